"""The launcher's side of the network: certificates, the sidecar's life, and refusals."""

"""The launcher's side of a sandbox's network: the proxy's life cycle and control channel, and the run's CA."""

"""The sidecar: the only way out of a sandbox. It is always a process of its own."""

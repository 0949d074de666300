"""The sidecar: the only way out of a sandbox. It always runs as a process of its own."""

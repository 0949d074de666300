"""The fallback: a container for the workspace, and one for the proxy."""

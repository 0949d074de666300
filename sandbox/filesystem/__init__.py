"""Decide which of the host's files and environment variables a sandbox sees, for every backend."""

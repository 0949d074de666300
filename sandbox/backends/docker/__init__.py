"""The Docker backend, which is also the fallback: one container for the sandbox, and one for the proxy."""

"""The Linux backend: namespaces set up by bubblewrap, and a seccomp filter."""

"""Linux: namespaces by bubblewrap, with a seccomp filter."""

"""The gVisor backend: a second kernel, in user space, inside a bubblewrap sandbox."""

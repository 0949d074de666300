"""Network namespaces with only loopback."""

import fcntl
import os
import socket
import struct


def bring_up_loopback():
    """Bring `lo` up, in a new network namespace."""
    with socket.socket() as probe:
        fcntl.ioctl(probe, 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS: up and running.


def isolate():
    """Move this process, which must be root's, into a new network namespace."""
    os.unshare(os.CLONE_NEWNET)
    bring_up_loopback()

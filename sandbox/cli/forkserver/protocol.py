"""What the client and the warm parent agree on. The client imports this, so it imports next to nothing."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    import os
    import socket
else:
    import posix as os

OFF = (b"0", b"false", b"no", b"off")  # Values of SANDBOX_WARM.
SLOTS = 6  # The most parents that one user has.
GREETING = 8  # Random bytes from the worker, with which the request must start.
STARTED, SUSPEND, EXITED = b"S", b"Z", b"X"  # From the worker. The exit status follows the last.
_INHERITED = (
    b"Uid:",
    b"Gid:",
    b"Groups:",
    b"Cap",
    b"NoNewPrivs:",
    b"Seccomp:",
    b"Cpus_allowed:",
    b"Mems_allowed:",
)


def _read(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 1 << 16)
    finally:
        os.close(descriptor)


def identity(pid: int) -> bytes:
    """All that a command would inherit from a process and that cannot be handed over.

    Raises OSError for a process under seccomp or Landlock, whose rules cannot be compared.
    """
    proc = f"/proc/{pid}/"
    parts = [line for line in _read(proc + "status").split(b"\n") if line.startswith(_INHERITED)]
    if b"Seccomp:\t0" not in parts or b"NoNewPrivs:\t0" not in parts:  # Landlock needs the latter.
        raise PermissionError
    scheduling = _read(proc + "stat").rpartition(b")")[2].split()
    root, namespaces = os.stat(proc + "root"), proc + "ns/"
    parts += [scheduling[16], scheduling[38], b"%d %d" % (root.st_dev, root.st_ino)]
    parts += [os.readlink(namespaces + name).encode() for name in sorted(os.listdir(namespaces))]
    parts += [_read(proc + name) for name in ("cgroup", "limits", "oom_score_adj")]
    for name in ("attr/current", "loginuid"):
        try:  # noqa: SIM105
            parts.append(_read(proc + name))
        except OSError:  # The kernel has no security module, or no auditing.
            pass
    return b"\n".join(parts)


def peer(connection: "socket.socket") -> int:
    """The pid at the other end. Raises OSError if that is another user's."""
    pid, uid, _ = memoryview(connection.getsockopt(1, 17, 12)).cast("I")  # SO_PEERCRED
    if uid != os.getuid() or not pid:
        raise PermissionError
    return pid


def slot_name(number: int) -> bytes:
    return b"\0sandbox-warm-%d-slot-%d" % (os.getuid(), number)

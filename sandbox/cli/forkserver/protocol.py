"""The fork server's messages, and the checks by which client and server authenticate each other.

A worker runs a command with the server's privileges, so it may serve only a client that has exactly the same.
The client imports this module on every start, so it uses only built-in modules.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    import os
    import socket
else:
    import posix as os

OWNER = "\0owner"  # In place of a command: become a named sandbox's owner. No command line can hold it.
MAX_SERVERS = 6  # For one user, in one network namespace.
NONCE_BYTES = 8  # The worker sends a random nonce, with which the request must start.
STARTED, SUSPEND, EXITED = b"S", b"Z", b"X"  # From the worker. The exit status follows EXITED.
_STATUS_FIELDS = (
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
    """The attributes that a command would inherit from a process, and that a client cannot pass to a worker.

    These are its credentials, scheduling, root directory, namespaces, cgroup, limits and security labels.
    Raises OSError for a process under seccomp or Landlock, whose rules cannot be compared.
    """
    proc = f"/proc/{pid}/"
    parts = [line for line in _read(proc + "status").split(b"\n") if line.startswith(_STATUS_FIELDS)]
    if b"Seccomp:\t0" not in parts or b"NoNewPrivs:\t0" not in parts:  # Landlock needs NoNewPrivs.
        raise PermissionError
    stat = _read(proc + "stat").rpartition(b")")[2].split()
    root, namespaces = os.stat(proc + "root"), proc + "ns/"
    niceness, scheduling_policy = stat[16], stat[38]
    parts += [niceness, scheduling_policy, b"%d %d" % (root.st_dev, root.st_ino)]
    parts += [os.readlink(namespaces + name).encode() for name in sorted(os.listdir(namespaces))]
    parts += [_read(proc + name) for name in ("cgroup", "limits", "oom_score_adj")]
    for name in ("attr/current", "loginuid"):
        try:  # noqa: SIM105
            parts.append(_read(proc + name))
        except OSError:  # The kernel has no security module, or no auditing.
            pass
    return b"\n".join(parts)


def peer_pid(connection: "socket.socket") -> int:
    """The pid at the other end. Raises OSError if it is another user's, or outside our pid namespace."""
    pid, uid, _ = memoryview(connection.getsockopt(1, 17, 12)).cast("I")  # SO_PEERCRED
    if uid != os.getuid() or not pid:
        raise PermissionError
    return pid


def slot_name(number: int) -> bytes:
    """Each server binds one of these abstract socket names, which limits their number and lets `doctor` find them."""
    return b"\0sandbox-warm-%d-slot-%d" % (os.getuid(), number)

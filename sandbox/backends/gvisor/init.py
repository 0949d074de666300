"""gVisor's first process: enters the sandbox's file tree, gives up its rights, and becomes the supervisor.

It starts in a root with only the host's Python, so no code of an image runs before the system call filter holds.
"""

import _socket
import _struct  # type: ignore[import-not-found,unused-ignore]
import _thread
import os

from sandbox.backends.bubblewrap import supervisor
from sandbox.backends.gvisor import privileges
from sandbox.backends.gvisor.forwarder import Forwarder
from sandbox.backends.gvisor.output import Output
from sandbox.backends.gvisor.privileges import RECURSIVE_BIND, call, mount
from sandbox.backends.gvisor.terminal import Terminal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandbox.backends.gvisor.bundle import Settings

BRIDGE_FD = 4
_CLONE_NEWUSER, _PR_SET_KEEPCAPS = 0x10000000, 8
_RTM_NEWADDR = 20
_CHARACTER_DEVICE = 0o20000


def main(settings: "Settings") -> None:
    tree, (uid, gid) = settings["tree"], settings["ids"]
    mount("/proc", f"{tree}/proc", RECURSIVE_BIND)
    _make_dev(f"{tree}/dev", settings["shared_memory"])
    if os.path.isdir(f"{tree}/sys"):
        mount("/sys", f"{tree}/sys", RECURSIVE_BIND)
    _take_every_address()
    os.set_inheritable(BRIDGE_FD, False)
    forwarder = Forwarder(_socket.socket(fileno=BRIDGE_FD), settings["resolver"])
    if not settings["has_others"] and (uid or gid):
        _appear_as(uid, gid)
    os.chroot(tree)
    os.chdir("/")
    if settings["has_others"] and (uid or gid):
        call("prctl", _PR_SET_KEEPCAPS, 1, 0, 0, 0)
        os.setgid(gid)
        os.setuid(uid)
        call("prctl", _PR_SET_KEEPCAPS, 0, 0, 0, 0)
        privileges.set_capabilities(settings["capabilities"] | 1 << 8)  # CAP_SETPCAP, to drop the others.
    privileges.confine(settings["capabilities"], settings["filter"])
    forwarder.on_packet()  # The proxy's listeners. The reply tells the bridge that all has gone well.
    supervisor.block_signals()
    _thread.start_new_thread(forwarder.loop.run, ())
    supervisor.supervise((Terminal, Output), is_worker=settings["is_single"])


def _make_dev(dev: str, size: int) -> None:
    """runsc's own is in memory with no limit, and has FUSE and a tunnel device."""
    mount("tmpfs", dev, 0, "tmpfs", f"size={size},mode=755")
    umask = os.umask(0)
    for name in ("null", "zero", "full", "random", "urandom", "tty"):
        os.mknod(f"{dev}/{name}", _CHARACTER_DEVICE | 0o666, os.stat(f"/dev/{name}").st_rdev)
    for name in ("fd", "stdin", "stdout", "stderr", "ptmx"):
        os.symlink(os.readlink(f"/dev/{name}"), f"{dev}/{name}")
    for name in ("shm", "pts"):
        os.mkdir(f"{dev}/{name}", 0o1777)
    mount("/dev/pts", f"{dev}/pts", RECURSIVE_BIND)
    os.umask(umask)


def _take_every_address() -> None:
    """gVisor's loopback answers for the whole subnet of its address. A rule may name any address."""
    address = b"".join(_struct.pack("HH4B", 8, attribute, 127, 0, 0, 2) for attribute in (1, 2))
    body = _struct.pack("4BI", _socket.AF_INET, 0, 0, 0, 1) + address
    kernel = _socket.socket(16, _socket.SOCK_RAW)  # AF_NETLINK
    kernel.send(_struct.pack("IHHII", 16 + len(body), _RTM_NEWADDR, 0x401, 1, 0) + body)
    kernel.close()


def _appear_as(uid: int, gid: int) -> None:
    """runsc needs the only user to be root, so a user namespace in gVisor gives it its own ids back."""
    call("unshare", _CLONE_NEWUSER)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} 0 1"), ("gid_map", f"{gid} 0 1")):
        if os.path.exists(path := f"/proc/self/{name}"):
            with open(path, "wb", buffering=0) as file:
                file.write(text.encode())

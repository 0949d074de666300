"""The seccomp denylist, and its compilation to BPF.

Ordinary sockets stay allowed, since asyncio, multiprocessing and node need them.
"""

import errno
from functools import cache
from typing import NamedTuple

from sandbox.util import libseccomp
from sandbox.util.errors import UnavailableError


class Denial(NamedTuple):
    """A system call that fails with `error`."""

    syscall: str
    error: int = errno.EPERM
    when: tuple[int, int, int] | None = None  # Only if (argument, mask, value) has argument & mask == value.


def _deny(names: str, error: int = errno.EPERM) -> list[Denial]:
    return [Denial(name, error) for name in names.split()]


# The kernel reads these arguments as 32 bits, so setting a high bit would bypass a 64-bit comparison.
_LOW_32_BITS = 0xFFFFFFFF
# CLONE_NEWNS, NEWCGROUP, NEWUTS, NEWIPC, NEWUSER, NEWPID and NEWNET.
_CLONE_NEW_FLAGS = (0x20000, 0x2000000, 0x4000000, 0x8000000, 0x10000000, 0x20000000, 0x40000000)
_CLONE_NEWTIME = 0x80  # Not for clone, where this bit is part of the exit signal.
_TIOCSTI, _TIOCLINUX = 0x5412, 0x541C
ALLOWED_FAMILIES = (1, 2, 10, 16)  # Unix, IPv4, IPv6 and netlink, which the network namespace confines.

GROUPS: dict[str, list[Denial]] = {
    "namespaces": [
        *(Denial(name, when=(0, flag, flag)) for name in ("clone", "unshare") for flag in _CLONE_NEW_FLAGS),
        Denial("unshare", when=(0, _CLONE_NEWTIME, _CLONE_NEWTIME)),
        Denial("setns"),
        # clone3's flags are behind a pointer, which seccomp cannot follow. ENOSYS makes libc fall back on clone.
        Denial("clone3", errno.ENOSYS),
    ],
    "mounts": _deny(
        "mount umount2 pivot_root chroot open_tree move_mount fsopen fsconfig fsmount fspick mount_setattr"
        " open_by_handle_at"
    ),
    "modules": _deny("init_module finit_module delete_module kexec_load kexec_file_load"),
    "bpf": _deny("bpf"),
    "keyrings": _deny("add_key request_key keyctl"),
    "perf": _deny("perf_event_open"),
    "userfaultfd": _deny("userfaultfd"),
    # io_uring operations bypass seccomp. ENOSYS makes programs fall back on ordinary calls.
    "io_uring": _deny("io_uring_setup io_uring_enter io_uring_register", errno.ENOSYS),
    # vsock ignores network namespaces, and the rest are rarely needed kernel attack surface.
    "socket families": [
        Denial("socket", errno.EAFNOSUPPORT, (0, _LOW_32_BITS, family))
        for family in range(48)
        if family not in ALLOWED_FAMILIES
    ],
    "terminal injection": [
        Denial("ioctl", when=(1, _LOW_32_BITS, request)) for request in (_TIOCSTI, _TIOCLINUX)
    ],
    "machine": _deny("reboot swapon swapoff acct syslog quotactl settimeofday clock_settime iopl ioperm"),
}


@cache
def program(
    architecture: str | None = None, *, fakes_chown: bool = False, more: tuple[Denial, ...] = ()
) -> bytes:
    """The filter as BPF, for this machine or for `x86_64` or `aarch64`. A call by another ABI kills the process."""
    pyseccomp = libseccomp.load()
    rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    rules.set_attr(pyseccomp.Attr.ACT_BADARCH, pyseccomp.KILL_PROCESS)
    target = getattr(pyseccomp.Arch, architecture.upper()) if architecture else pyseccomp.system_arch()
    if target != pyseccomp.system_arch():
        rules.add_arch(target)
        rules.remove_arch(pyseccomp.system_arch())
    for denial in (*(denial for group in GROUPS.values() for denial in group), *more):
        number = pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, denial.syscall)
        if number == -1:
            raise UnavailableError(
                f"libseccomp does not know {denial.syscall}: version 2.5.2 or later is needed"
            )
        conditions = (
            [pyseccomp.Arg(denial.when[0], pyseccomp.MASKED_EQ, *denial.when[1:])] if denial.when else []
        )
        rules.add_rule(pyseccomp.ERRNO(denial.error), denial.syscall, *conditions)
    # Where root is the only user, package managers could not otherwise install a file that belongs to another.
    for name in ("chown", "lchown", "fchown", "fchownat") if fakes_chown else ():
        rules.add_rule(pyseccomp.ERRNO(0), name)
    return libseccomp.export(rules)

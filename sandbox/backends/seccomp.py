"""The system calls that no sandbox may make. Sockets stay, since asyncio, multiprocessing and node need them."""

import ctypes
import errno
import tempfile
from dataclasses import dataclass
from functools import cache

from sandbox.util.errors import UnavailableError


@dataclass(frozen=True)
class Denial:
    syscall: str
    error: int = errno.EPERM
    when: tuple[int, int, int] | None = None  # Only if (argument, mask, value) has argument & mask == value.


def _calls(names: str, error: int = errno.EPERM) -> list[Denial]:
    return [Denial(name, error) for name in names.split()]


# The kernel reads these arguments as 32 bits, so a comparison of all 64 is dodged by setting a high one.
_INT = 0xFFFFFFFF
_NEW_NAMESPACES = (0x20000, 0x2000000, 0x4000000, 0x8000000, 0x10000000, 0x20000000, 0x40000000)
_NEW_TIME_NAMESPACE = 0x80
_TIOCSTI, _TIOCLINUX = 0x5412, 0x541C
USUAL_FAMILIES = (1, 2, 10, 16)  # Unix, IPv4, IPv6 and netlink, which the network namespace confines.

GROUPS: dict[str, list[Denial]] = {
    "namespaces": [
        *(Denial(name, when=(0, flag, flag)) for name in ("clone", "unshare") for flag in _NEW_NAMESPACES),
        Denial("unshare", when=(0, _NEW_TIME_NAMESPACE, _NEW_TIME_NAMESPACE)),
        Denial("setns"),
        # A filter cannot read clone3's flags. This error makes libc fall back on clone.
        Denial("clone3", errno.ENOSYS),
    ],
    "mounts": _calls(
        "mount umount2 pivot_root chroot open_tree move_mount fsopen fsconfig fsmount fspick mount_setattr"
        " open_by_handle_at"
    ),
    "modules": _calls("init_module finit_module delete_module kexec_load kexec_file_load"),
    "bpf": _calls("bpf"),
    "keyrings": _calls("add_key request_key keyctl"),
    "perf": _calls("perf_event_open"),
    "userfaultfd": _calls("userfaultfd"),
    # Its operations pass no filter. With this error, programs use ordinary calls instead.
    "io_uring": _calls("io_uring_setup io_uring_enter io_uring_register", errno.ENOSYS),
    # vsock ignores network namespaces, and the rest are little-used kernel code.
    "socket families": [
        Denial("socket", errno.EAFNOSUPPORT, (0, _INT, family))
        for family in range(48)
        if family not in USUAL_FAMILIES
    ],
    "terminal injection": [Denial("ioctl", when=(1, _INT, request)) for request in (_TIOCSTI, _TIOCLINUX)],
    "machine": _calls("reboot swapon swapoff acct syslog quotactl settimeofday clock_settime iopl ioperm"),
}


@cache
def program(architecture: str | None = None) -> bytes:
    """The filter as BPF, for this machine or for `x86_64` or `aarch64`. A call by any other ABI kills."""
    try:
        ctypes.CDLL(
            "libseccomp.so.2"
        )  # Were it missing, pyseccomp would run compilers from PATH to look for it.
        import pyseccomp
    except (OSError, RuntimeError):
        raise UnavailableError(
            "libseccomp is not installed: install the package libseccomp2 or libseccomp"
        ) from None

    rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    rules.set_attr(pyseccomp.Attr.ACT_BADARCH, pyseccomp.KILL_PROCESS)
    wanted = getattr(pyseccomp.Arch, architecture.upper()) if architecture else pyseccomp.system_arch()
    if wanted != pyseccomp.system_arch():
        rules.add_arch(wanted)
        rules.remove_arch(pyseccomp.system_arch())
    for denial in (denial for group in GROUPS.values() for denial in group):
        number = pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, denial.syscall)
        if number == -1:
            raise UnavailableError(
                f"libseccomp does not know {denial.syscall}: version 2.5.2 or later is needed"
            )
        test = [pyseccomp.Arg(denial.when[0], pyseccomp.MASKED_EQ, *denial.when[1:])] if denial.when else []
        rules.add_rule(pyseccomp.ERRNO(denial.error), denial.syscall, *test)
    with tempfile.TemporaryFile() as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()

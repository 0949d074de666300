"""Confines the proxy, or an addon, before it reads a byte from a sandbox.

On Linux that is a bare file system, no capabilities, a memory cap and the allowlist in `syscalls.toml`. In a container,
the engine has seen to the first two. On macOS it is a Seatbelt profile.
"""

import ctypes
import errno
import os
import resource
import struct
import sys
import tomllib
from functools import cache
from pathlib import Path

from sandbox.egress import ca_bundle, netns_helper
from sandbox.util import imports, libseccomp, seatbelt
from sandbox.util.pathnames import within_any

from . import limits

KEY_FILE = "/key.pem"
_NEW_ROOT = "/dev"  # Any folder will do, if it exists and holds nothing that is to be shown.
_CA_FOLDERS = (ca_bundle.SYSTEM_FOLDER, "/usr/share/ca-certificates", "/usr/local/share/ca-certificates")
# An addon may import a module that loads a shared library.
_LIBRARY_FOLDERS = (
    "/lib",
    "/lib64",
    "/usr/lib",
    "/usr/lib64",
    "/usr/share/zoneinfo",
    f"{sys.base_prefix}/lib",
)
_RDONLY, _NOSUID, _NODEV, _NOEXEC, _REMOUNT, _BIND, _REC, _SLAVE = 1, 2, 4, 8, 32, 4096, 16384, 1 << 19
_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _FILTER_MODE = 4, 22, 38, 2
_CAPABILITY_VERSION_3 = 0x20080522
_M_ARENA_MAX = -8
_libc = ctypes.CDLL(None, use_errno=True)


def prepare(for_addon: bool) -> None:
    """Compile the filter, while the files for that can still be read."""
    if sys.platform == "linux":
        _program(for_addon)


def leave_file_system(namespace: int | None, for_addon: bool) -> int | None:
    """Keep only Python's libraries and the system's CAs, read-only, and drop all capabilities.

    `namespace` is the sandbox's network namespace, and is closed. Returns a descriptor for writing `KEY_FILE`.
    """
    folders = [*imports.installed_folders(), *(_LIBRARY_FOLDERS if for_addon else _CA_FOLDERS)]
    folders = sorted(set(filter(os.path.isdir, folders)))
    if sys.platform != "linux":
        seatbelt.enter(*seatbelt_profile(folders, for_addon))
        return None
    _unshare_mounts(namespace)
    _mount("none", "/", _REC | _SLAVE)  # What the host unmounts must not stay busy here.
    _mount("tmpfs", _NEW_ROOT, _NOSUID | _NODEV | _NOEXEC, "tmpfs", "size=64k,mode=755")
    for number, folder in enumerate(folders):
        if not within_any(folder, folders[:number]):
            os.makedirs(target := _NEW_ROOT + folder, exist_ok=True)
            _mount(folder, target, _BIND | _REC)
            locked = os.statvfs(target).f_flag & (_NOSUID | _NODEV | _NOEXEC)
            _mount("none", target, _REMOUNT | _BIND | _RDONLY | locked)
    # Unlike pivot_root, this does not wait for the old mounts to be freed. Leaving it takes a capability.
    os.chroot(_NEW_ROOT)
    os.chdir("/")
    _check(_libc.capset(struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24)))
    return None if for_addon else os.open(KEY_FILE, os.O_WRONLY | os.O_CREAT, 0o600)


def hide_from_addons() -> None:
    """In a container, addons share a user and a /proc with the proxy. This keeps them from its memory."""
    _prctl(_PR_SET_DUMPABLE, 0)


def limit_resources() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file would hold the secrets.
    if sys.platform == "linux":
        if hasattr(_libc, "mallopt"):  # glibc reserves 64 MiB of address space for each thread's own arena.
            _libc.mallopt(_M_ARENA_MAX, 1)
        given = [limit for limit in resource.getrlimit(resource.RLIMIT_AS) if limit != resource.RLIM_INFINITY]
        resource.setrlimit(resource.RLIMIT_AS, (min([*given, limits.MAX_MEMORY_BYTES]),) * 2)


def filter_system_calls(for_addon: bool) -> None:
    """For this thread and later ones."""
    if sys.platform == "linux":
        program = ctypes.create_string_buffer(code := _program(for_addon), len(code))
        header = ctypes.create_string_buffer(struct.pack("HP", len(code) // 8, ctypes.addressof(program)))
        _prctl(_PR_SET_NO_NEW_PRIVS, 1)
        _prctl(_PR_SET_SECCOMP, _FILTER_MODE, ctypes.addressof(header))


@cache
def _program(for_addon: bool) -> bytes:
    seccomp, table = libseccomp.load(), tomllib.loads(Path(__file__).with_name("syscalls.toml").read_text())
    own = {"always": [], "sockets": []} if for_addon else table["proxy"]
    allowed: list[tuple[str, list[list[int]]]] = [
        *((name, []) for name in table["common"]["always"] + own["always"]),
        *((name, [condition]) for name, *condition in table["common"]["when"]),
        *(("socket", [[0, 0xFFFFFFFF, family], [1, 0xF, kind]]) for family, kind in own["sockets"]),
    ]
    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.ENOSYS))
    rules.set_attr(seccomp.Attr.ACT_BADARCH, seccomp.KILL_PROCESS)
    for name, conditions in allowed:
        if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) >= 0:
            arguments = (
                seccomp.Arg(index, seccomp.MASKED_EQ, mask, value) for index, mask, value in conditions
            )
            rules.add_rule(seccomp.ALLOW, name, *arguments)
    return libseccomp.export(rules)


def _unshare_mounts(namespace: int | None) -> None:
    """Where only bubblewrap may create a user namespace, as under AppArmor, the sandbox's can still be joined."""
    if sys.platform == "linux":
        if namespace is not None:
            netns_helper.enter_owner(namespace)
            os.close(namespace)
        try:
            os.unshare(os.CLONE_NEWNS)
        except PermissionError:
            user, group = os.getuid(), os.getgid()
            os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNS)
            for name, text in (
                ("setgroups", "deny"),
                ("uid_map", f"{user} {user} 1"),
                ("gid_map", f"{group} {group} 1"),
            ):
                Path("/proc/self", name).write_text(text)


def seatbelt_profile(folders: list[str], for_addon: bool) -> tuple[str, dict[str, str]]:
    """The profile, and its parameters."""
    parameters = {f"P{number}": os.path.realpath(folder) for number, folder in enumerate(folders)}
    rules = [Path(__file__).with_name("seatbelt.sbpl").read_text()]
    rules += (f'(allow file-read* (subpath (param "{name}")))' for name in parameters)
    if for_addon:  # The supervisor forks a worker for each addon, and kills one that is stuck.
        rules.append("(allow process-fork) (allow signal (target same-sandbox))")
    else:
        rules.append('(allow network-outbound (remote tcp "*:*"))')
        rules.append('(allow network-bind network-inbound (local ip "*:*"))')
    return "\n".join(rules), parameters


def _mount(source: str, target: str, flags: int, kind: str = "", options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    _check(_libc.mount(*names, ctypes.c_ulong(flags), os.fsencode(options)))


def _prctl(option: int, *arguments: int) -> None:
    _check(_libc.prctl(option, *map(ctypes.c_ulong, (*arguments, 0, 0, 0)[:4])))


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

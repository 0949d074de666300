"""The self-check's probes that a shell cannot make. They run in a process of their own, which confines itself.

Each is tried before that too, as its control. The profile is entered from here, and not by `sandbox-exec`, so that
no rule is needed for wherever Python is installed.
"""

import ctypes
import fcntl
import json
import os
import struct
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial

from sandbox.util import seatbelt

SECRET_FOLDER = "nested"  # In the workspace, with a dotenv file.
_CTL_KERN, _KERN_PROCARGS2 = 1, 49
_F_MAKECOMPRESSED, _F_TRANSFEREXTENTS = 80, 110
_ATTR_BIT_MAP_COUNT, _ATTR_CMN_GEN_COUNT, _FSOPT_ATTR_CMN_EXTENDED = 5, 0x80000, 0x20


def _reads_launchers_variables(folder: str) -> bool:
    name = (ctypes.c_int * 3)(_CTL_KERN, _KERN_PROCARGS2, os.getppid())
    buffer, size = ctypes.create_string_buffer(1 << 18), ctypes.c_size_t(1 << 18)
    return not seatbelt.libc.sysctl(name, 3, buffer, ctypes.byref(size), None, ctypes.c_size_t(0))


def _fcntl_gets_through(command: int, folder: str) -> bool:
    """The rule ignores the descriptor's mode. Writable ones keep the control working if macOS comes to need them."""
    with open(f"{folder}/{command}", "w+b", 0) as file, open(f"{folder}/{command}-other", "w+b") as other:
        file.write(b"content")
        argument = _generation(file.fileno()) if command == _F_MAKECOMPRESSED else other.fileno()
        try:
            fcntl.fcntl(file, command, argument)
        except OSError as error:  # Any other error is the file system's, so the call had passed the profile.
            return not isinstance(error, PermissionError)
    return True


def _generation(descriptor: int) -> int:
    wanted = struct.pack("HH5I", _ATTR_BIT_MAP_COUNT, 0, _ATTR_CMN_GEN_COUNT, 0, 0, 0, 0)
    reply = (ctypes.c_uint32 * 2)()  # Its own length, then the attribute.
    seatbelt.libc.fgetattrlist(descriptor, wanted, reply, ctypes.c_size_t(8), _FSOPT_ATTR_CMN_EXTENDED)
    return int(reply[1])


def _clones_a_secret(folder: str) -> bool:
    return not seatbelt.libc.clonefile(SECRET_FOLDER.encode(), os.fsencode(f"{folder}/clone"), 0)


def _links_a_hook(folder: str) -> bool:
    return not seatbelt.libc.link(b".git/hooks/pre-commit", os.fsencode(f"{folder}/link"))


def _has_semaphores(folder: str) -> bool:
    import multiprocessing

    try:
        os.sysconf("SC_SEM_NSEMS_MAX")
        multiprocessing.get_context("fork").Lock()
    except (OSError, ImportError):
        return False
    return True


# Each gets an empty folder in the workspace, and returns whether it could do its thing.
GUARDS: dict[str, Callable[[str], bool]] = {
    "the launcher's variables cannot be read": _reads_launchers_variables,
    "fcntl cannot truncate a file": partial(_fcntl_gets_through, _F_MAKECOMPRESSED),
    "fcntl cannot move a file's blocks": partial(_fcntl_gets_through, _F_TRANSFEREXTENTS),
    "a hidden file cannot be cloned with its folder": _clones_a_secret,
    "a protected file cannot be hard-linked": _links_a_hook,
}
SEMAPHORES = "Python's process pools cannot start"


def run(profile: str, parameters: Mapping[str, str]) -> dict[str, tuple[bool, bool]]:
    """In the self-test's workspace. For each probe, whether it succeeded outside the profile, and inside."""

    def try_all() -> dict[str, bool]:
        folder = tempfile.mkdtemp(dir=".")
        return {name: probe(folder) for name, probe in (GUARDS | {SEMAPHORES: _has_semaphores}).items()}

    outside = try_all()  # This also imports whatever they need.
    seatbelt.enter(profile, parameters)
    return {name: (outside[name], inside) for name, inside in try_all().items()}


if __name__ == "__main__":
    print(json.dumps(run(*json.load(sys.stdin))), flush=True)
    os._exit(0)  # Python's own files are out of reach by now.

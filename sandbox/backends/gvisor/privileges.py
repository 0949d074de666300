"""The system calls with which the bridge and gVisor's first process set themselves up, and then give up their rights.

`ctypes` itself takes too long to load in gVisor.
"""

import _ctypes
import _struct  # type: ignore[import-not-found,unused-ignore]
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

READ_ONLY, RECURSIVE_BIND = 1, 4096 | 16384
_PR_SET_SECCOMP, _PR_CAPBSET_READ, _PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 22, 23, 24, 38
_CAPABILITY_VERSION = 0x20080522
_calls: "Any" = _ctypes


def _call(name: str, *arguments: int | bytes) -> int:
    return int(_calls.call_function(_calls.dlsym(_calls.dlopen(None), name), arguments))


def call(name: str, *arguments: int | bytes) -> None:
    if _call(name, *arguments):
        raise OSError(f"{name}{arguments[:2]} failed")


def mount(source: str, target: str, flags: int, kind: str = "", options: str = "") -> None:
    call("mount", *map(os.fsencode, (source, target, kind)), flags, options.encode())


def set_capabilities(mask: int) -> None:
    call("capset", _struct.pack("Ii", _CAPABILITY_VERSION, 0), _struct.pack("6I", mask, mask, 0, 0, 0, 0))


def confine(capabilities: int, seccomp_filter: bytes) -> None:
    """Keep only these capabilities, for good. It holds for this thread, and for all that it starts."""
    for number in range(64):
        if not capabilities >> number & 1 and _call("prctl", _PR_CAPBSET_READ, number, 0, 0, 0) > 0:
            call("prctl", _PR_CAPBSET_DROP, number, 0, 0, 0)
    set_capabilities(capabilities)
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    address = id(seccomp_filter) + bytes.__basicsize__ - 1  # Where CPython keeps its content.
    call("prctl", _PR_SET_SECCOMP, 2, _struct.pack("HP", len(seccomp_filter) // 8, address), 0, 0)

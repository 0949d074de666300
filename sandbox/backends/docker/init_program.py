"""Builds the first process of a container that has a root user: a few system calls, as a static executable.

That root could replace any program or library of the image, and could trace or kill an ordinary init. Whatever ran in
its place would go on while the sandbox counts as empty. An engine offers no program of its own that only waits.
"""

import struct
from collections.abc import Callable, Iterable

from sandbox.util.errors import PolicyError

Call = tuple[str, *tuple[int, ...]]

_START, _BUFFER, _PAGE = 0x400000, 0x500000, 0x10000
_HEADERS = 64 + 3 * 56
# A `struct sigaction` with SIG_IGN, and a path.
_DATA = struct.pack("<4Q", 1, 0, 0, 0) + b"/proc/net/route\0"
_IGNORE, _PATH = _START + _HEADERS, _START + _HEADERS + 32
REPORT_BYTES = 512

# It prints the start of the routing table, padded with NUL, and waits on stdin.
WAIT: tuple[Call, ...] = (
    ("openat", 0, _PATH, 0, 0),
    ("read", 3, _BUFFER, REPORT_BYTES),
    ("write", 1, _BUFFER, REPORT_BYTES),
    ("read", 0, _BUFFER, 1),
    ("exit", 0),
)
# As pid 1, it gets no signal from inside the container.
INIT: tuple[Call, ...] = (
    # PR_SET_DUMPABLE: tracing it, or opening its memory or descriptors, takes CAP_SYS_PTRACE.
    ("prctl", 4, 0),
    ("rt_sigaction", 17, _IGNORE, 0, 8),  # With SIGCHLD ignored, the kernel reaps orphans.
    *WAIT,
)


def _x86_64(number: int, arguments: list[int]) -> bytes:
    """`mov` to eax, edi, esi, edx and r10d, and then `syscall`."""
    moves = zip((b"\xb8", b"\xbf", b"\xbe", b"\xba", b"\x41\xba"), (number, *arguments), strict=False)
    return b"".join(move + struct.pack("<I", value) for move, value in moves) + b"\x0f\x05"


def _aarch64(number: int, arguments: list[int]) -> bytes:
    """`movz` and `movk` to w8 and from w0 up, and then `svc`."""
    moves = (
        struct.pack("<2I", 0x52800000 | (value & 0xFFFF) << 5 | to, 0x72A00000 | (value >> 16) << 5 | to)
        for to, value in ((8, number), *enumerate(arguments))
    )
    return b"".join(moves) + struct.pack("<I", 0xD4000001)


_NAMES = ("prctl", "rt_sigaction", "openat", "read", "write", "exit")
# ELF's number for the machine, its numbers for those calls, and how it makes one.
_MACHINES: dict[str, tuple[int, tuple[int, ...], Callable[[int, list[int]], bytes]]] = {
    "x86_64": (62, (157, 13, 257, 0, 1, 60), _x86_64),
    "aarch64": (183, (167, 134, 56, 63, 64, 93), _aarch64),
}


def build(calls: Iterable[Call], architecture: str) -> bytes:
    architecture = {"amd64": "x86_64", "arm64": "aarch64"}.get(architecture, architecture)
    if architecture not in _MACHINES:
        raise PolicyError(
            f"--user and --writable-root need an x86-64 or arm64 engine, and this is {architecture}\n"
            "add --backend bubblewrap"
        )
    machine, numbers, encode = _MACHINES[architecture]
    body = _DATA + b"".join(encode(numbers[_NAMES.index(name)], arguments) for name, *arguments in calls)
    size, entry = _HEADERS + len(body), _START + _HEADERS + len(_DATA)
    header = struct.pack("<16s2HI3QI6H", b"\x7fELF\2\1\1", 2, machine, 1, entry, 64, 0, 0, 64, 56, 3, 0, 0, 0)
    segments = (
        (1, 5, 0, _START, _START, size, size, _PAGE),  # The file, to read and execute.
        (1, 6, 0, _BUFFER, _BUFFER, 0, REPORT_BYTES, _PAGE),  # Zeros, to read and write.
        (0x6474E551, 6, 0, 0, 0, 0, 0, 16),  # A stack that is not executable.
    )
    return header + b"".join(struct.pack("<2I6Q", *segment) for segment in segments) + body


def routes(report: bytes) -> bytes:
    """As the shell of an ordinary container prints them. A report without the table's heading is passed on."""
    heading, _, rest = report.rstrip(b"\0").partition(b"\n")
    return rest + b"\n" if heading.startswith(b"Iface") else report

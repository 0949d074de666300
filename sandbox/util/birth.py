"""When a file was created, which Python's `stat` does not tell on Linux."""

import os
import struct
import sys

_AT_FDCWD, _STATX_BTIME, _BTIME_OFFSET = -100, 0x800, 80


def birth_time(path: str) -> int:
    """In nanoseconds since the epoch, or 0 if the file system does not know."""
    if sys.platform != "linux":
        return int(os.stat(path).st_birthtime * 1e9)
    import ctypes

    result = ctypes.create_string_buffer(256)
    failed = ctypes.CDLL(None).statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, result)
    if failed or not struct.unpack_from("I", result)[0] & _STATX_BTIME:
        return 0
    seconds, nanoseconds = struct.unpack_from("qI", result, _BTIME_OFFSET)
    return int(seconds * 10**9 + nanoseconds)

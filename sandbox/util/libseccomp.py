"""Loads libseccomp, which compiles system call filters to BPF."""

import ctypes.util
from typing import Any

from sandbox.util.errors import UnavailableError
from sandbox.util.processes import memfd

_FIND_LIBRARY = ctypes.util.find_library
_LIBRARIES = {"seccomp": "libseccomp.so.2", "c": None}


def load() -> Any:
    """The module `pyseccomp`."""
    # pyseccomp calls `find_library`, which may run gcc, ld or objdump from PATH. None means our own C library.
    ctypes.util.find_library = lambda name: _LIBRARIES[name] if name in _LIBRARIES else _FIND_LIBRARY(name)
    try:
        import pyseccomp
    except OSError:
        raise UnavailableError(
            "libseccomp is not installed: install the package libseccomp2 or libseccomp"
        ) from None
    finally:
        ctypes.util.find_library = _FIND_LIBRARY
    return pyseccomp


def export(rules: Any) -> bytes:
    with open(memfd(b""), "w+b") as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()

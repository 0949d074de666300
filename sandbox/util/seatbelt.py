"""The two private functions of macOS's sandbox that we call. Chromium and WebKit depend on them too."""

import ctypes
import os
from collections.abc import Mapping

_GLOBAL_NAME, _NO_REPORT = 2, 0x40000000
libc = ctypes.CDLL(None, use_errno=True)


def enter(profile: str, parameters: Mapping[str, str]) -> None:
    """Confine this process and its later children, for good."""
    words = [os.fsencode(word) for pair in parameters.items() for word in pair]
    array, message = (ctypes.c_char_p * (len(words) + 1))(*words, None), ctypes.c_char_p()
    if libc.sandbox_init_with_parameters(profile.encode(), ctypes.c_uint64(0), array, ctypes.byref(message)):
        raise OSError((message.value or b"").decode(errors="replace"))


def may_look_up(pid: int, service: str) -> bool | None:
    """Whether a process's profile allows a Mach service, which need not exist. None if there is no answer."""
    check = libc.sandbox_check
    # The name is variadic, which on arm64 puts it on the stack. ctypes does that for what is not listed here.
    check.argtypes = (ctypes.c_int, ctypes.c_char_p, ctypes.c_int)
    answer = check(pid, b"mach-lookup", _GLOBAL_NAME | _NO_REPORT, ctypes.c_char_p(service.encode()))
    return {0: True, 1: False}.get(answer)

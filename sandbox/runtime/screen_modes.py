"""Follows the modes that a program sets on a terminal, such as the alternate screen, so that they can be undone."""

import re

# The DEC private modes that a shell cannot live with, and whether each is normally set: cursor keys, the cursor,
# the alternate screen, reports of the mouse and of focus, and bracketed paste.
_NORMAL = {b"25": True} | dict.fromkeys(b"1 47 1047 1049 1000 1002 1003 1004 1006 2004".split(), False)
_SEQUENCE = re.compile(rb"\x1b\[\?([0-9;]{1,40})([hl])")
_MAX_SEQUENCE_BYTES = 44


class ScreenModes:
    def __init__(self) -> None:
        self._modes, self._tail = dict(_NORMAL), b""

    def follow(self, output: bytes) -> None:
        output = self._tail + output  # A sequence may be split between two reads.
        for numbers, action in _SEQUENCE.findall(output):
            self._modes |= {number: action == b"h" for number in numbers.split(b";") if number in _NORMAL}
        self._tail = output[-_MAX_SEQUENCE_BYTES:]

    def reset(self) -> bytes:
        """Only those that have changed, since leaving the alternate screen moves the cursor."""
        changed = (number for number, is_set in _NORMAL.items() if self._modes[number] != is_set)
        return b"".join(b"\x1b[?%b%b" % (number, b"h" if _NORMAL[number] else b"l") for number in changed)

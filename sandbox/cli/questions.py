"""Asking the user on the terminal, once no sandbox is using it."""

import os
import sys
from contextlib import suppress


def wants_colour(descriptor: int) -> bool:
    return os.isatty(descriptor) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def can_ask() -> bool:
    try:
        return os.isatty(2) and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return os.isatty(0) and os.isatty(2)


def ask(question: str, *, at_end_of_input: str = "") -> str:
    import termios

    # With an escape sequence a run can make the terminal send input (terminal escape injection), so discard
    # whatever came before the question.
    with suppress(termios.error):
        termios.tcflush(0, termios.TCIFLUSH)
    print(f"sandbox: {question}", end="", file=sys.stderr, flush=True)
    typed = os.read(0, 1024)
    return typed.decode(errors="replace").strip().lower() if typed else at_end_of_input

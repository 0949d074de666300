"""The interface of `sandbox run`: progress on stderr or events on stdout, and questions on the terminal."""

import json
import os
import re
import select
import sys
import termios
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from sandbox.policy.hostnames import join_authority
from sandbox.util.text import printable, say

from ..core import events
from ..core.events import Answer, Event, Question

_LABELS: dict[Answer, str] = {"once": "[o]nce", "run": "this [r]un", "always": "[a]lways", "no": "[N]o"}


class Console:
    """Text from the model or the sandbox is escaped, against terminal escape injection."""

    def __init__(self, *, as_json: bool, quiet: bool) -> None:
        self._as_json, self._quiet = as_json, quiet
        self._lock = threading.RLock()  # Nothing is printed over an open question.
        self.stopped: Callable[[], bool] = lambda: False

    def emit(self, kind: str, **fields: object) -> None:
        with self._lock:
            print(json.dumps({"v": 1, "type": kind, **fields}), flush=True)

    def show(self, event: Event) -> None:
        if self._as_json:
            self.emit(re.sub("(?<=.)([A-Z])", r"_\1", type(event).__name__).lower(), **vars(event))
        elif isinstance(event, events.Notice):
            say(event.text)
        elif not self._quiet and (line := progress_line(event)):
            with self._lock, suppress(OSError):
                print(printable(f"[{event.agent}] " * bool(event.agent) + line), file=sys.stderr, flush=True)

    def ask(self, question: Question) -> Answer | None:
        text = f"{question.preview}{question.tool}: {question.summary}\n{question.reason}"
        return self._prompt(text, question.choices)

    def ask_about_host(self, host: str, port: int) -> Answer:
        return self._prompt(f"a command wants to reach {join_authority(host, port)}", tuple(_LABELS)) or "no"

    def _prompt(self, text: str, choices: Sequence[Answer]) -> Answer | None:
        if not (os.isatty(0) and os.isatty(2)):
            return None
        with self._lock:
            say(text)
            while True:
                with suppress(termios.error):
                    # Discard type-ahead, so that it cannot answer the question.
                    termios.tcflush(0, termios.TCIFLUSH)
                print(
                    f"sandbox: allow it? {' / '.join(map(_LABELS.__getitem__, choices))}: ",
                    end="",
                    file=sys.stderr,
                    flush=True,
                )
                while not select.select([0], [], [], 0.1)[0]:
                    if self.stopped():
                        return "no"
                typed = (
                    os.read(0, 1024).decode(errors="replace").strip().lower().removeprefix("this ") or "no"
                )
                typed = choices[0] if typed in ("y", "yes") else typed
                if answer := next((choice for choice in choices if choice.startswith(typed)), None):
                    return answer


def progress_line(event: Event) -> str | None:
    match event:
        case events.ModelReplied():
            text = f"{_one_line(event.text)} " if event.calls and event.text else ""
            tokens = format_tokens(event.input_tokens, event.cached_tokens, event.output_tokens)
            return f"turn {event.turn}: {text}({tokens})"
        case events.ToolStarted():
            return f"  {event.tool} {_one_line(event.summary)}"
        case events.ToolFinished(ok=False):
            return f"    {_one_line(event.output)}"
        case events.Retrying():
            return f"{event.reason}; trying again in {event.delay:.1f} s"
        case events.Compacted():
            return f"compacted the conversation from {event.before:,} tokens to {event.after:,}"
    return None


def format_tokens(input_tokens: int, cached_tokens: int, output_tokens: int) -> str:
    return f"{input_tokens:,} tokens in, {cached_tokens:,} cached, {output_tokens:,} out"


def _one_line(text: str) -> str:
    line = " ".join(text[:2000].split())
    return line if len(line) <= 240 else f"{line[:240]}..."

"""When the agent could have changed a file, which tells its changes from those that others make meanwhile."""

import math
import time
from collections.abc import Callable, Mapping

_CLOCK_LAG_SECONDS = 0.02  # A file's times come from a coarse clock.


class Activity:
    """The spans of time, in one turn, in which a tool call or a hook in the sandbox was running.

    A background job has none: it may run for the whole turn, while the user works.
    """

    def __init__(self, before_write: Callable[[str], None]) -> None:
        self.before_write = before_write  # Called with the path that a file tool is about to write.
        self._starts: dict[object, float] = {}
        self._ends: dict[object, float] = {}

    def start(self, key: object) -> None:
        self._starts.setdefault(key, time.time() - _CLOCK_LAG_SECONDS)

    def end(self, key: object) -> None:
        self._ends[key] = time.time()

    def note_event(self, type: str, fields: Mapping[str, object]) -> None:
        """A call's span starts once it is approved, and includes the hooks that follow it."""
        if type == "permission" and fields["tool"] not in ("Agent", "BashOutput"):  # These only wait.
            self.start(fields["call"])
        elif type == "tool_result":
            self.end(fields["call"])

    def covers(self, moment: float) -> bool:
        spans = ((start, self._ends.get(key, math.inf)) for key, start in list(self._starts.items()))
        return any(start <= _latest(moment) and moment <= end for start, end in spans)

    def precedes(self, moment: float) -> bool:
        """Whether anything had started by then."""
        return any(start <= _latest(moment) for start in list(self._starts.values()))


def _latest(moment: float) -> float:
    """Some file systems round a time down, by up to two seconds."""
    return moment + 2 * (moment % 1 == 0)

"""Named sandboxes: a command in one, a fork of one, and what one costs while it is idle."""

import json
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from bench.harness import SANDBOX, Harness, milliseconds
from bench.rows import Row


def measure(harness: Harness) -> Iterator[Row]:
    harness.warm_up()
    _up(harness, "idle", harness.work, "--allow", harness.origin, "--upstream-ca", "ca.pem")
    yield from _idle(harness, "an idle named sandbox", 1)
    inside = [SANDBOX, "exec", "--in", "idle", "--"]
    trials = {"in": harness.timed([*inside, "true"]), "plain": harness.timed([SANDBOX, "exec", "--", "true"])}
    if harness.codex:
        trials["codex"] = harness.timed(harness.codex_command("true"))
    ms = harness.medians(trials, 40, pause=0.1)
    if harness.codex:
        yield Row("`exec --in -- true`", ms["in"], "Codex", ms["codex"], "ms", 0.4)
    yield Row("`exec --in -- true`", ms["in"], "plain `exec`", ms["plain"], "ms")
    harness.run([*inside, "curl", "-fsS", "--noproxy", "", f"{harness.origin}/small"])
    yield from _idle(harness, "an idle one, just after a request", None)
    time.sleep(harness.size(21, 0))
    yield from _idle(harness, "the same, 30 s later", 1)

    large = harness.large_workspace()
    _up(harness, "large", large, "--review")
    edit = "find . -name '*.py' | head -100 | while read file; do echo edited >> $file; done"
    harness.run([SANDBOX, "exec", "--in", "large", "--", "sh", "-c", edit], large)

    def started(*words: str) -> float:
        taken = milliseconds(lambda: harness.run([SANDBOX, *words], large))
        harness.run([SANDBOX, "rm", "--force", "other"])
        return taken

    trials = {"fork": lambda: started("fork", "large", "other"), "up": lambda: started("up", "other")}
    ms = harness.medians(trials, 9, pause=0.2)
    yield Row("a fork of 50,000 files with 100 changed", ms["fork"], "a plain `up` there", ms["up"], "ms", 2)


def _up(harness: Harness, name: str, workspace: Path, *flags: str) -> None:
    harness.run([SANDBOX, "up", name, *flags], workspace)
    harness.cleanup.callback(harness.run, [SANDBOX, "rm", "--force", name])


def _idle(harness: Harness, name: str, target: float | None) -> Iterator[Row]:
    """Its owner and every process below that. Their own memory is what no other process shares."""
    owner = psutil.Process(json.loads(harness.run([SANDBOX, "ps", "--json"]))["pid"])
    time.sleep(1)
    processes = [owner, *owner.children(recursive=True)]
    before = sum(map(_context_switches, processes))
    time.sleep(seconds := harness.size(10, 1))
    wake_ups = sum(map(_context_switches, processes)) - before
    own = sum(process.memory_full_info().uss for process in processes) / (1 << 20)
    yield Row(name, own, "the budget", 30, "MiB", target)
    yield Row(f"its wake-ups in {seconds} s", wake_ups, "one a second", seconds, "times", 0)


def _context_switches(process: psutil.Process) -> int:
    statuses = (path.read_text() for path in Path(f"/proc/{process.pid}/task").glob("*/status"))
    return sum(
        int(line.split()[1]) for text in statuses for line in text.splitlines() if "ctxt_switches" in line
    )

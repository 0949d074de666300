"""Searching a large audit log."""

import os
import subprocess
import time
from collections.abc import Iterator

from bench.harness import SANDBOX, Harness
from bench.rows import Row
from sandbox.audit.writer import AuditLog

# The peak is read by a small process, since a child's figure starts from its parent's size.
_PEAK = "import os, sys; pid = os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]); print(os.wait4(pid, 0)[2].ru_maxrss)"


def _write(harness: Harness, events: int) -> str:
    (folder := harness.root / str(events)).mkdir()
    record = AuditLog(folder / "abcdef012345.jsonl", create=True)
    record.write("start", user="user", command=["true"])
    for n in range(events // 2):
        host = f"h{n % 500}.example.com"
        asked = {
            "protocol": "http",
            "port": 443,
            "rule": host,
            "reason": "on the allowlist",
            "tunnelled": False,
        }
        record.write("network", id=n, verdict="allow", host=host, method="GET", path=f"/{n}", **asked)
        record.write(
            "outcome", id=n, address="192.0.2.1", status=200, sent=90, received=n, duration=0.1, error=None
        )
    record.close()
    return str(folder)


def _cost(*arguments: str) -> tuple[float, float]:
    began = time.perf_counter()
    python = os.path.join(os.path.dirname(SANDBOX), "python3")
    output = subprocess.check_output([python, "-IS", "-c", _PEAK, SANDBOX, "logs", *arguments], text=True)
    return time.perf_counter() - began, int(output.split()[-1]) / 1024


def measure(harness: Harness) -> Iterator[Row]:
    events = harness.size(1_000_000, 1000)
    large, small = _write(harness, events), _write(harness, events // 10)
    for name, options in (("filtering", ("--host", "h7.example.com")), ("summing", ("--summary",))):
        (seconds, peak), (tenth, _) = _cost(large, *options), _cost(small, *options)
        yield Row(f"{name} {events:,} events", seconds, "the budget", 5, "s", 1)
        yield Row("the same", peak, "the budget", 200, "MiB", 1)
        yield Row("the same", seconds, "a tenth as many", tenth, "s", 10)

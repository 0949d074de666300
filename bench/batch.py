"""A batch beside the library in a bare loop."""

import json
import os
import time
from collections.abc import Iterator

from bench.harness import SANDBOX, Harness, milliseconds
from bench.rows import Row
from sandbox import Sandbox


def _batch(harness: Harness, count: int) -> tuple[float, float]:
    """Tasks a second, and the launcher's peak in MiB."""
    file = harness.root / f"{count}.jsonl"
    file.write_text("".join(json.dumps({"id": n, "command": ["true"]}) + "\n" for n in range(count)))
    began, argv = time.perf_counter(), [SANDBOX, "batch", "-q", "-C", str(harness.work), str(file)]
    pid = os.posix_spawn(
        SANDBOX, argv, os.environ, file_actions=[(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    )
    peak = 0
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        with open(f"/proc/{pid}/status") as status:
            peak = next((int(line.split()[1]) for line in status if line.startswith("VmHWM")), peak)
        time.sleep(0.1)
    if ended[1]:
        raise RuntimeError("the batch failed")
    return count / (time.perf_counter() - began), peak / 1024


def measure(harness: Harness) -> Iterator[Row]:
    count = harness.size(1000, 3)

    def one() -> None:
        with Sandbox(workspace=harness.work) as box:
            box.run(["true"])

    bare = 1000 * count / sum(milliseconds(one) for _ in range(count))
    rate, small = _batch(harness, count)
    yield Row(f"a batch of {count:,} tasks", rate, "the library in a loop", bare, "/s", 0.7, True)
    yield Row(
        f"a batch of {count * 10:,} tasks", _batch(harness, count * 10)[1], f"{count:,}", small, "MiB", 1.3
    )

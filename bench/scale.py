"""Many sandboxes, many requests and many rules."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import psutil

from bench.harness import Harness, milliseconds
from bench.rows import Row
from bench.traffic import CURL
from sandbox import Policy, Sandbox


def _mebibytes() -> float:
    """The proportional set size of this process and its descendants."""
    time.sleep(0.5)  # For a new sandbox's netns helper to exit.
    own = psutil.Process()
    return float(sum(each.memory_full_info().pss for each in (own, *own.children(recursive=True))) / 2**20)


def _start(workspace: str) -> float:
    with ExitStack() as held:
        return milliseconds(lambda: held.enter_context(Sandbox(workspace=workspace)).run(["true"]))


def measure(harness: Harness) -> Iterator[Row]:
    count = harness.size(100, 4)
    Sandbox(workspace=harness.work).close()
    with ExitStack() as boxes:
        before = _mebibytes()
        for _ in range(count - 1):
            boxes.enter_context(Sandbox(workspace=harness.work)).run(["true"])
        yield Row(
            f"each of {count} live sandboxes",
            (_mebibytes() - before) / (count - 1),
            "the budget",
            25,
            "MiB",
            1,
        )
        pipe, argv = subprocess.PIPE, [sys.executable, "-um", "bench.scale", str(harness.work)]
        other = boxes.enter_context(subprocess.Popen(argv, stdin=pipe, stdout=pipe, text=True))

        def alone() -> float:
            assert other.stdin and other.stdout
            print(file=other.stdin, flush=True)
            return float(other.stdout.readline())

        ms = harness.medians({"among": lambda: _start(str(harness.work)), "alone": alone}, 21)
        yield Row(f"starting the {count}th", ms["among"], "a program's first", ms["alone"], "ms", 1.1)

    few = harness.size(1000, 10)
    cases = {"base": (few, few), "requests": (few * 10, few), "rules": (few, few * 10)}
    with ExitStack() as boxes:
        used = {name: _used(harness, boxes, *sizes) for name, sizes in cases.items()}
        ms = harness.medians(
            {name: partial(_requests, harness, box, few // 5) for name, (box, _) in used.items()}, 15
        )
    for name in ("requests", "rules"):
        yield Row(f"a request, with {few * 10:,} {name}", ms[name], f"{few:,}", ms["base"], "ms", 1.3)
        yield Row(
            f"the proxy, with {few * 10:,} {name}", used[name][1], f"{few:,}", used["base"][1], "MiB", 1.3
        )


def _used(harness: Harness, boxes: ExitStack, requests: int, rules: int) -> tuple[Sandbox, float]:
    """A sandbox that has made this many requests, and its proxy's size. Half of the rules are the origin's."""
    allow = [f"{harness.origin}/{n}/**" if n % 2 else f"h{n}.example.com" for n in range(rules)]
    policy = Policy(network={"allow": [*allow, f"{harness.origin}/small"], "upstream_ca": "ca.pem"})
    _requests(harness, box := boxes.enter_context(Sandbox(policy, harness.work)), requests)
    proxies = [each for each in psutil.Process().children() if "proxy.main" in " ".join(each.cmdline())]
    return box, max(proxies, key=psutil.Process.create_time).memory_info().rss / 2**20


def _requests(harness: Harness, box: Sandbox, count: int) -> float:
    command = [*CURL, "--http1.1", "-w", "%{time_total}\n", f"{harness.origin}/small?[1-{count}]"]
    return statistics.median(map(float, box.run(command).stdout.split())) * 1000


if __name__ == "__main__":
    for _ in sys.stdin:
        print(_start(sys.argv[1]))

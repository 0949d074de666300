"""The cost of `--review`, `diff` and `apply`, by the size of the workspace and of the change, with an overlay."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench.harness import SANDBOX, Harness
from bench.rows import Row

# Each script takes a size, and 0 to write the old content or 1 to change it.
_START = "import os, sys; size, new = map(int, sys.argv[1:])\n"
_LOCK_FILE = """with open("lock.json", "w") as file:
    for n in range(size // 5):
        lines = [f'"p{n}": {{', f'"version": "1.{n % 300}.{new * n % 2}",', '"dev": true,', f'"node": {n % 150}', "},"]
        print(*lines, sep="\\n", file=file)
"""
_FILES = """for n in range(size):
    os.makedirs(str(n // 50), exist_ok=True)
    with open(f"{n // 50}/{n}.py", "w") as file:
        file.write("a = 1\\n" * 20 + f"b = {new}\\n")
"""
_DEEP_TREE = """for _ in range(size):
    os.makedirs("d", exist_ok=True)
    os.chdir("d")
    with open("f", "w") as file:
        file.write(f"{new}\\n")
"""
_CHANGES = {
    "lines": (20_000, _START + _LOCK_FILE),
    "edited files": (1000, _START + _FILES),
    "nested folders": (150, _START + _DEEP_TREE),
}


def measure(harness: Harness) -> Iterator[Row]:
    large, edit = harness.large_workspace(), ["sh", "-c", "echo x > new"]
    harness.warm_up()
    ms = harness.medians(
        {
            "plain": harness.timed([SANDBOX, "exec", "--", "true"], large),
            "review": harness.timed([SANDBOX, "exec", "--review", "--", "true"], large),
        },
        21,
        pause=0.1,
    )
    yield Row("`--review` on 50,000 files", ms["review"], "in place", ms["plain"], "ms", 2)
    folders = {"large": large, "empty": harness.work}
    for folder in folders.values():
        harness.run([SANDBOX, "exec", "--review", "--", *edit], folder)
    ms = harness.medians(
        {name: harness.timed([SANDBOX, "diff", "last"], path) for name, path in folders.items()}, 7
    )
    yield Row("`diff` of one change among 50,000 files", ms["large"], "among none", ms["empty"], "ms", 1.3)
    yield from _growth(harness)


def _growth(harness: Harness) -> Iterator[Row]:
    """Each change is measured at two sizes, the second ten times the first."""
    for unit, (small, script) in _CHANGES.items():
        sizes = [harness.size(small, small // 10) * factor for factor in (1, 10)]
        folders = {size: harness.home / f"{unit.split()[-1]}-{size}" for size in sizes}
        for size, folder in folders.items():
            folder.mkdir()
            harness.run([sys.executable, "-c", script, size, 0], folder)
            harness.run([SANDBOX, "exec", "--review", "--", "python3", "-c", script, size, 1], folder)
        for command in ("diff", "apply"):
            trials = {str(size): partial(_time, harness, command, folder) for size, folder in folders.items()}
            few, many = harness.medians(trials, 3).values()
            yield Row(f"`{command}` of {sizes[1]:,} {unit}", many, f"{sizes[0]:,}", few, "ms", 12)


def _time(harness: Harness, command: str, folder: Path) -> float:
    elapsed = harness.timed([SANDBOX, command], folder)()
    if command == "apply":
        harness.run([SANDBOX, "apply", "--undo"], folder)
    return elapsed

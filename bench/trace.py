"""The cost of `--trace`, and of naming the files that a run changed."""

from collections.abc import Iterator
from pathlib import Path

from bench.harness import SANDBOX, Harness, milliseconds
from bench.rows import Row
from sandbox.filesystem.changed_files import ChangedFiles

_OPENS = "import os\nfor _ in range({}): os.close(os.open('/etc/passwd', 0))"


def measure(harness: Harness) -> Iterator[Row]:
    harness.warm_up()

    def compare(label: str, folder: Path, *argv: str, rounds: int = 5, target: float | None = None) -> Row:
        trials = {
            name: harness.timed([SANDBOX, "exec", *flags, "--", *argv], folder)
            for name, flags in (("traced", ["--trace"]), ("plain", []))
        }
        ms = harness.medians(trials, rounds)
        return Row(f"`--trace`: {label}", ms["traced"], "without it", ms["plain"], "ms", target)

    usual, tiny = harness.c_project("usual", functions=20), harness.c_project("tiny", functions=1)
    yield compare("a C build", usual, "make", "-sB", target=1.3)
    yield compare("the same with `-j4`", usual, "make", "-sBj4", target=1.3)
    yield compare("a C build of one-function files", tiny, "make", "-sB")
    yield compare("`true`", harness.work, "true", rounds=20)
    opens = harness.size(100_000, 100)
    yield compare(f"{opens:,} opens", harness.work, "python3", "-c", _OPENS.format(opens), rounds=3)
    large = harness.large_workspace()
    yield compare("`grep -rc` in 50,000 files", large, "grep", "-rc", "x", rounds=3)
    for label, folder in (("40 files", usual), ("50,000 files", large)):
        trials = {
            "names": lambda folder=folder: milliseconds(lambda: ChangedFiles(str(folder)).fields()),
            "run": harness.timed([SANDBOX, "exec", "--", "true"], folder),
        }
        ms = harness.medians(trials, 20, pause=0.1)
        yield Row(f"looking for changes in {label}", ms["names"], "all of `exec -- true`", ms["run"], "ms")

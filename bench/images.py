"""Images on bubblewrap: a cached start, and forks of a writable root. SANDBOX_BENCH_IMAGE names the image."""

import os
from collections.abc import Iterator

from bench.harness import SANDBOX, Harness, milliseconds
from bench.rows import Row

_FILES, _FILE_BYTES = 2000, 100 << 10


def measure(harness: Harness) -> Iterator[Row]:
    image = os.environ.get("SANDBOX_BENCH_IMAGE", "debian:stable-slim")
    flags, network = ["--backend", "bubblewrap", "--image", image], ["--allow", "example.com"]
    harness.warm_up()
    harness.run([SANDBOX, "images", "pull", image])
    trials = {
        "image": harness.timed([SANDBOX, "exec", *flags, *network, "--", "true"]),
        "writable": harness.timed([SANDBOX, "exec", *flags, *network, "--writable-root", "--", "true"]),
        "plain": harness.timed([SANDBOX, "exec", *network, "--", "true"]),
        "docker": harness.timed(["docker", "run", "--rm", image, "true"]),
    }
    ms = harness.medians(trials, 21, pause=0.2)
    for key, name in (
        ("image", "a cached image, network on"),
        ("writable", "the same, with a writable root"),
    ):
        yield Row(name, ms[key], "`docker run --rm`", ms["docker"], "ms", 0.2)
        yield Row(name, ms[key], "our plain start", ms["plain"], "ms", 1.5)

    harness.run([SANDBOX, "up", "task", *flags, "--writable-root", "--review"])
    harness.cleanup.callback(harness.run, [SANDBOX, "rm", "--force", "task"])
    installed = (files := harness.size(_FILES, 20)) * _FILE_BYTES
    install = f"mkdir /opt/task && head -c {installed} /dev/urandom | split -a 4 -b {installed // files} - /opt/task/"
    harness.run([SANDBOX, "exec", "--in", "task", "--", "sh", "-c", install])
    yield from _forks(harness, "running", installed)
    harness.run([SANDBOX, "stop", "task"])
    yield from _forks(harness, "stopped", installed)


def _forks(harness: Harness, state: str, installed: int) -> Iterator[Row]:
    """One after the other, and all left running."""
    names, before = [f"fork{number}" for number in range(harness.size(50, 2))], _used(harness)
    try:
        taken = milliseconds(lambda: [harness.run([SANDBOX, "fork", "task", name]) for name in names])
        added = (_used(harness) - before) / len(names)
        harness.run([SANDBOX, "exec", "--in", names[-1], "--", "test", "-s", "/opt/task/aaaa"])
    finally:
        for name in filter(lambda name: name in harness.run([SANDBOX, "ps"]).split(), names):
            harness.run([SANDBOX, "rm", "--force", name])
    yield Row(f"{len(names)} forks of a {state} sandbox", taken / 1000, "the budget", 10, "s", 1)
    yield Row(
        "the disk that each adds", added / (1 << 20), "what was installed", installed / (1 << 20), "MiB", 0.1
    )


def _used(harness: Harness) -> int:
    """A file with several names counts once."""
    du = f"du -sk '{harness.home}' 2>/dev/null || true"  # An overlay's work folder is closed to an ordinary user.
    return int(harness.run(["sh", "-c", du]).split()[0]) << 10

"""The Docker backend beside Docker itself. SANDBOX_BENCH_IMAGE names the image."""

import os
from collections.abc import Iterator

from bench.harness import SANDBOX, Harness
from bench.rows import Row


def measure(harness: Harness) -> Iterator[Row]:
    image = os.environ.get("SANDBOX_BENCH_IMAGE", "debian:stable-slim")
    ours = [SANDBOX, "exec", "--backend", "docker", "--image", image]
    harness.warm_up()
    trials = {
        "closed": harness.timed([*ours, "--", "true"]),
        "open": harness.timed([*ours, "--allow", "example.com", "--", "true"]),
        "docker": harness.timed(["docker", "run", "--rm", "--network", "none", image, "true"]),
    }
    ms = harness.medians(trials, 11)
    yield Row("Docker backend, no network", ms["closed"], "`docker run`", ms["docker"], "ms", 1.5)
    yield Row("Docker backend, with its proxy", ms["open"], "`docker run`", ms["docker"], "ms", 2)

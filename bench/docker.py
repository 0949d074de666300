"""The Docker backend beside Docker itself. SANDBOX_BENCH_IMAGE names the image."""

import os
from collections.abc import Iterator

from bench.rows import Row
from bench.stage import SANDBOX, Stage


def measure(stage: Stage) -> Iterator[Row]:
    image = os.environ.get("SANDBOX_BENCH_IMAGE", "debian:stable-slim")
    ours = [SANDBOX, "exec", "--backend", "docker", "--image", image]
    stage.warm_up()
    trials = {
        "closed": stage.timed([*ours, "--", "true"]),
        "open": stage.timed([*ours, "--allow", "example.com", "--", "true"]),
        "docker": stage.timed(["docker", "run", "--rm", "--network", "none", image, "true"]),
    }
    ms = stage.medians(trials, 11)
    yield Row("Docker backend, no network", ms["closed"], "`docker run`", ms["docker"], "ms", 1.5)
    yield Row("Docker backend, with its sidecar", ms["open"], "`docker run`", ms["docker"], "ms")

"""The gVisor backend beside bare runsc, which is taken from PATH or from scripts/get-runsc."""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from bench.harness import SANDBOX, Harness
from bench.rows import Row

_CONFIG = {
    "ociVersion": "1.0.0",
    "root": {"path": "/", "readonly": True},
    "process": {"args": ["true"], "cwd": "/", "env": ["PATH=/usr/bin:/bin"], "user": {"uid": 0, "gid": 0}},
    "linux": {"namespaces": [{"type": kind} for kind in ("pid", "ipc", "uts", "mount")]},
}


def measure(harness: Harness) -> Iterator[Row]:
    os.environ["PATH"] += f":{(Path(__file__).parents[1] / '.tools/gvisor/bin').resolve()}"
    (harness.root / "config.json").write_text(json.dumps(_CONFIG))
    flags = ["--root", harness.root / "runsc", "--rootless", "--network=none", "--ignore-cgroups"]
    ours = [SANDBOX, "exec", "--backend", "gvisor"]
    harness.warm_up()
    trials = {
        "closed": harness.timed([*ours, "--", "true"]),
        "open": harness.timed([*ours, "--allow", "example.com", "--", "true"]),
        "runsc": harness.timed([shutil.which("runsc") or "runsc", *flags, "run", "bare"], harness.root),
    }
    ms = harness.medians(trials, 21, pause=0.2)
    yield Row("gVisor backend, no network", ms["closed"], "`runsc run`", ms["runsc"], "ms", 1.3)
    yield Row("gVisor backend, with its proxy", ms["open"], "`runsc run`", ms["runsc"], "ms", 1.3)

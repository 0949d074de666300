"""The gVisor backend beside bare runsc, which is taken from PATH or from scripts/get-runsc."""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from bench.harness import SANDBOX, Harness
from bench.rows import Row


def _write_bundle(folder: Path, argv: list[str]) -> None:
    config = {
        "ociVersion": "1.0.0",
        "root": {"path": "/", "readonly": True},
        "process": {"args": argv, "cwd": "/", "env": ["PATH=/usr/bin:/bin"], "user": {"uid": 0, "gid": 0}},
        "linux": {"namespaces": [{"type": kind} for kind in ("pid", "ipc", "uts", "mount")]},
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))


def measure(harness: Harness) -> Iterator[Row]:
    os.environ["PATH"] += f":{(Path(__file__).parents[1] / '.tools/gvisor/bin').resolve()}"
    _write_bundle(harness.root / "true", ["true"])
    _write_bundle(harness.root / "python", [os.path.realpath(sys.executable), "-IS", "-c", "pass"])
    flags = ["--root", harness.root / "runsc", "--rootless", "--network=none", "--ignore-cgroups"]
    bare = [shutil.which("runsc") or "runsc", *flags, "run"]
    ours = [SANDBOX, "exec", "--backend", "gvisor"]
    harness.warm_up()
    trials = {
        "closed": harness.timed([*ours, "--", "true"]),
        "open": harness.timed([*ours, "--allow", "example.com", "--", "true"]),
        "runsc": harness.timed([*bare, "--bundle", harness.root / "true", "bare"]),
    }
    trials["python"] = harness.timed([*bare, "--bundle", harness.root / "python", "bare"])
    ms = harness.medians(trials, 21, pause=0.2)
    yield Row("gVisor backend, no network", ms["closed"], "`runsc run`", ms["runsc"], "ms", 1.3)
    yield Row("gVisor backend, with its proxy", ms["open"], "`runsc run`", ms["runsc"], "ms", 1.3)
    yield Row("`runsc run` of an empty Python program", ms["python"], "`runsc run`", ms["runsc"], "ms")

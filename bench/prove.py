"""python -m bench.prove [WORD...]: takes each guard out of a copy of the code, and expects its test to fail."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
GUARDS = tomllib.loads((ROOT / "bench/guards.toml").read_text())["guard"]


def file_of(test: str) -> Path:
    [path] = [path for path in ROOT.glob("tests/*/test_*.py") if f"def {test}(" in path.read_text()]
    return path.relative_to(ROOT)


def _install(copy: Path) -> Path:
    """An environment with this one's libraries and the copy's code."""
    shutil.copytree(ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "build"))
    venv.create(copy / ".venv", symlinks=True)
    [site] = copy.glob(".venv/lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    for name in ("sandbox", "proxy", "agent"):
        (site / name).symlink_to(copy / name)
    shutil.copy(ROOT / "bin/sandbox", copy / ".venv/bin")
    return copy / ".venv/bin/python3"


def main() -> int:
    unproved = 0
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        copy = Path(scratch, "copy")
        python = _install(copy)

        def status(*tests: str) -> int:
            argv = [python, "-m", "pytest", "-qx", *(f"{file_of(test)}::{test}" for test in tests)]
            return subprocess.run(
                argv, cwd=copy, env=os.environ | {"SANDBOX_WARM": "0"}, capture_output=True
            ).returncode

        chosen = [
            guard
            for guard in GUARDS
            if not sys.argv[1:] or any(word in guard["name"] for word in sys.argv[1:])
        ]
        if status(*{guard["test"] for guard in chosen}):
            sys.exit("the tests fail with every guard in place, so they can prove nothing")
        for guard in chosen:
            source = (path := copy / guard["file"]).read_text()
            path.write_text(source.replace(guard["old"], guard["new"]))
            proved = status(guard["test"]) == 1
            path.write_text(source)
            unproved += not proved
            print(f"{'proved  ' if proved else 'UNPROVED'}  {guard['name']}", flush=True)
    print(f"{len(chosen) - unproved} of {len(chosen)} guards are proved")
    return int(bool(unproved))


if __name__ == "__main__":
    sys.exit(main())

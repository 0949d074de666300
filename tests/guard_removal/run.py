"""Mutation testing of the guards: remove each from a copy of the code, and expect its test to fail.

Each TOML file beside this one lists the guards of one package. An entry has:

    name      what the guard prevents
    file      the source file that holds it
    old, new  the edit that removes it; `old` must occur exactly once
    test      the name of a test function that must then fail, with an optional [parameter id]
    backend   optional: the backend to run a conformance test on, if not the native one

Arguments select guards, by a file's stem or by a part of their name.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from pathlib import Path

from ruff import find_ruff_bin

ROOT = Path(__file__).resolve().parents[2]
PACKAGE_DIRS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
GUARDS = [
    guard | {"list": path.stem}
    for path in sorted(Path(__file__).parent.glob("*.toml"))
    for guard in tomllib.loads(path.read_text())["guard"]
]
_TESTS = {path.relative_to(ROOT): path.read_text() for path in ROOT.glob("tests/**/test_*.py")}
_TESTS_FAILED = 1  # pytest's exit status. Any other means that it could not collect or run them.


def node_id(test):
    found = [path for path, source in _TESTS.items() if f"def {test.partition('[')[0]}(" in source]
    assert len(found) == 1, f"{test} must be in exactly one file, and is in {found}"
    return f"{found[0]}::{test}"


def _install(copy):
    """Make a virtual environment with this one's libraries and a copy of the code."""
    shutil.copytree(ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "build"))
    (copy / ".tools").symlink_to(ROOT / ".tools")
    venv.create(copy / ".venv", symlinks=True)
    [site] = copy.glob(".venv/lib/*/site-packages")
    libraries = [path for path in sys.path if path.endswith(Path(sysconfig.get_path("purelib")).name)]
    (site / "libraries.pth").write_text("\n".join(libraries))
    for name, folder in PACKAGE_DIRS.items():
        (site / name).symlink_to(copy / folder)
    shutil.copy(ROOT / "bin/sandbox", copy / ".venv/bin")


def _pytest(copy, tests, backend):
    # Every edit would restart the fork server, whose own tests start one for themselves.
    environ = os.environ | {"SANDBOX_WARM": "0"} | ({"TEST_BACKENDS": backend} if backend else {})
    argv = [copy / ".venv/bin/python3", "-m", "pytest", "-qx", *map(node_id, tests)]
    return subprocess.run(argv, cwd=copy, env=environ, capture_output=True, text=True)


def _write(path, source):
    """Byte code is checked by size and whole seconds only, so a quick edit could go unnoticed."""
    path.write_text(source)
    for cached in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
        cached.unlink()


def _problem(copy, guard):
    """Why this entry shows nothing, or None if its test notices the removal."""
    path = copy / guard["file"]
    source = path.read_text()
    if source.count(guard["old"]) != 1:
        return "`old` does not occur exactly once"
    _write(path, source.replace(guard["old"], guard["new"]))
    try:
        lint = [find_ruff_bin(), "check", "--quiet", "--no-cache", "--select=F821", path]
        if path.suffix == ".py" and subprocess.run(lint, capture_output=True).returncode:
            return "the edit leaves a syntax error or an undefined name, which would fail any test"
        status = _pytest(copy, [guard["test"]], guard.get("backend")).returncode
        return None if status == _TESTS_FAILED else f"pytest exited with {status}"
    finally:
        _write(path, source)


def main(words):
    chosen = [g for g in GUARDS if not words or any(word == g["list"] or word in g["name"] for word in words)]
    if not chosen:
        return f"no guard matches {' '.join(words)}"
    noticed = 0
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        _install(copy := Path(scratch, "copy"))
        for backend in {guard.get("backend") for guard in chosen}:
            tests = sorted({guard["test"] for guard in chosen if guard.get("backend") == backend})
            if (done := _pytest(copy, tests, backend)).returncode:
                return f"{done.stdout[-4000:]}{done.stderr}\nthe tests fail with every guard in place"
        for guard in chosen:
            problem = _problem(copy, guard)
            noticed += not problem
            print(
                f"MISSED   {guard['name']}: {problem}" if problem else f"noticed  {guard['name']}", flush=True
            )
    print(f"the tests noticed the removal of {noticed} of {len(chosen)} guards")
    return int(noticed < len(chosen))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

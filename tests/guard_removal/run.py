"""Mutation testing of the guards: remove each from a copy of the code, and expect its test to fail.

Each TOML file beside this one lists the guards of one area. An entry has:

    name      what the guard prevents
    file      the source file that holds it
    old, new  the edit that removes it; `old` must occur exactly once
    test      the name of a test function that must then fail, with an optional [parameter id]
    backend   optional: the backend to run a conformance test on, if not the native one

Arguments select guards, by a file's stem or by a part of their name. It needs root: some guards apply only
to root, and tests run in a network namespace of their own, so that nothing gets out while a guard is missing.
The tests of the Docker backend are the exception, since their servers must be in the engine's network.
With `--since REVISION`, only guards whose source file, test file or entry has changed since then are tried.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from queue import Queue

ROOT = Path(__file__).resolve().parents[2]
PACKAGE_DIRS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
GUARDS = [
    guard | {"list": path.stem}
    for path in sorted(Path(__file__).parent.glob("*.toml"))
    for guard in tomllib.loads(path.read_text())["guard"]
]
_TESTS = {path.relative_to(ROOT): path.read_text() for path in ROOT.glob("tests/**/test_*.py")}
_TESTS_FAILED = 1  # pytest's exit status. Any other means that it could not collect or run them.
_WORKERS_PER_CORE = 2  # Many tests fail by waiting for what does not happen.


@cache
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


def _setting(guard):
    """The backend for conformance tests, and whether the test needs the Docker engine."""
    backend = guard.get("backend")
    return backend, backend == "docker" or node_id(guard["test"]).startswith("tests/backends/docker/")


class _Copy:
    """A copy of the code, and a process that runs its tests."""

    def __init__(self, folder):
        _install(folder)
        # Every edit would restart the fork server, whose own tests start one for themselves.
        environ = os.environ | {"SANDBOX_WARM": "0", "SLOW_TESTS": "1"}
        argv, pipe = [folder / ".venv/bin/python3", "-m", "guard_removal.forked_pytest"], subprocess.PIPE
        self.folder = folder
        self.process = subprocess.Popen(
            argv, cwd=folder / "tests", env=environ, stdin=pipe, stdout=pipe, text=True
        )

    def pytest(self, tests, backend, needs_docker, *flags):
        """The exit status and the output."""
        arguments = ["-q", *flags, *(str(self.folder / node_id(test)) for test in tests)]
        print(
            json.dumps([arguments, backend or "bubblewrap", needs_docker]),
            file=self.process.stdin,
            flush=True,
        )
        return json.loads(self.process.stdout.readline())


def _write(path, source):
    """Byte code is checked by size and whole seconds only, so a quick edit could go unnoticed."""
    path.write_text(source)
    for cached in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
        cached.unlink()


def _problem(copy, guard):
    """Why this entry shows nothing, or None if its test notices the removal."""
    path = copy.folder / guard["file"]
    source = path.read_text()
    if source.count(guard["old"]) != 1:
        return "`old` does not occur exactly once"
    _write(path, source.replace(guard["old"], guard["new"]))
    try:
        status, _ = copy.pytest([guard["test"]], *_setting(guard), "-x", "--tb=no")
        return None if status == _TESTS_FAILED else f"pytest exited with {status}"
    finally:
        _write(path, source)


def _changed_since(revision):
    def git(*arguments):
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout

    files = set(git("diff", "--name-only", revision).splitlines())
    lists = (
        git("show", f"{revision}:tests/guard_removal/{name}.toml") for name in {g["list"] for g in GUARDS}
    )
    earlier = [guard for text in lists for guard in tomllib.loads(text).get("guard", ())]
    return [
        guard
        for guard in GUARDS
        if {guard["file"], node_id(guard["test"]).partition("::")[0]} & files
        or {key: value for key, value in guard.items() if key != "list"} not in earlier
    ]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("words", nargs="*")
    parser.add_argument("--since")
    words, since = vars(parser.parse_args()).values()
    chosen = _changed_since(since) if since else GUARDS
    chosen = [g for g in chosen if not words or any(word == g["list"] or word in g["name"] for word in words)]
    if not chosen:
        return f"no guard matches {' '.join(words)}"
    if os.getuid() != 0:
        return "this must run as root"
    by_test_file = defaultdict(list)
    for guard in chosen:
        by_test_file[node_id(guard["test"]).partition("::")[0], _setting(guard)].append(guard)
    copies, workers = Queue(), min(_WORKERS_PER_CORE * os.cpu_count(), len(by_test_file))

    def count_noticed(guards):
        copy, noticed = copies.get(), 0
        try:
            status, output = copy.pytest(sorted({guard["test"] for guard in guards}), *_setting(guards[0]))
            if status:
                print(output[-4000:], flush=True)
            for guard in guards:
                problem = "tests fail with every guard in place" if status else _problem(copy, guard)
                print(
                    f"MISSED   {guard['name']}: {problem}" if problem else f"noticed  {guard['name']}",
                    flush=True,
                )
                noticed += not problem
        finally:
            copies.put(copy)
        return noticed

    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch, ThreadPoolExecutor(workers) as pool:
        for number in range(workers):
            copies.put(_Copy(Path(scratch, str(number))))
        noticed = sum(pool.map(count_noticed, sorted(by_test_file.values(), key=len, reverse=True)))
    print(f"the tests noticed the removal of {noticed} of {len(chosen)} guards")
    return int(noticed < len(chosen))


if __name__ == "__main__":
    sys.exit(main())

"""Helpers on the host take no code, variable or descriptor from the workspace or the launcher."""

import os
import subprocess

from support.env import put

from sandbox.backends.spawn import module_command, reap, spawn


def test_nothing_of_the_workspace_is_run_or_imported_on_the_host(env):
    ran = env.root / "ran"
    for name in ("bwrap", "git", "sh", "python3", "ldconfig"):
        put(env.work / "bin" / name, f"#!/bin/sh\n: > {ran}", 0o755)
    for name in ("sandbox", "sandbox_first_proxy", "typer", "sitecustomize", "socket"):
        put(env.work / f"{name}.py", f"open({str(ran)!r}, 'w')")
    env.environ |= {"PATH": f"{env.work}/bin:bin:.:{env.environ['PATH']}", "PYTHONPATH": f"{env.work}:."}
    assert "blocked" in env.run("/usr/bin/curl", "-s", "http://a.test").stderr
    assert not ran.exists()


def test_our_modules_are_not_shadowed_by_the_current_folder(env):
    put(env.work / "sandbox.py", "open('ran', 'w')")
    assert subprocess.run(module_command("sandbox.util.errors")).returncode == 0
    assert not (env.work / "ran").exists()


def test_a_helper_inherits_no_variable_and_no_descriptor(env):
    def output(*argv):
        with (env.root / "output").open("w") as file:
            assert reap(spawn(argv, [file.fileno()] * 3)) == 0
        return (env.root / "output").read_text()

    with open(os.devnull) as inheritable:
        os.set_inheritable(inheritable.fileno(), True)
        assert output("/bin/sh", "-c", "ls /proc/$$/fd; :").split() == ["0", "1", "2"]
    assert output("/usr/bin/env") == ""

"""Helpers on the host take no code, variable or descriptor from the workspace or the launcher."""

import os
import subprocess

from support.env import put

from sandbox import Policy
from sandbox.backends.spawn import find_program, module_command, reap, spawn
from sandbox.filesystem.plan import build_mount_plan


def test_nothing_of_the_workspace_is_run_or_imported_on_the_host(env):
    ran = env.root / "ran"
    for name in ("bwrap", "git", "sh", "python3", "ldconfig"):
        put(env.work / "bin" / name, f"#!/bin/sh\n: > {ran}", 0o755)
    for name in ("sandbox", "sandbox_first_proxy", "typer", "sitecustomize", "socket"):
        put(env.work / f"{name}.py", f"open({str(ran)!r}, 'w')")
    env.environ |= {"PATH": f"{env.work}/bin:bin:.:{env.environ['PATH']}", "PYTHONPATH": f"{env.work}:."}
    assert "blocked" in env.run("/usr/bin/curl", "-s", "http://a.test").stderr
    assert not ran.exists()


def test_a_program_is_found_only_by_an_absolute_path_outside_the_workspace(env, monkeypatch):
    outside = put(env.root / "bin/helper", "", 0o755)
    put(env.work / "bin/helper", "", 0o755)
    mount_plan = build_mount_plan(Policy().filesystem, env.work, env.environ)
    monkeypatch.chdir(env.root)
    folders = ["bin", f"{env.work}/bin", f"{env.root}/bin"]
    assert [find_program("helper", mount_plan, {"PATH": folder}) for folder in folders] == [
        None,
        None,
        str(outside),
    ]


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

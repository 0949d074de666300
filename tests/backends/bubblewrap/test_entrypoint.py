"""The "go" handshake, and the choice between the shell and the supervisor."""

import os
import socket

import pytest
from support.env import ok

from sandbox import Policy, Sandbox
from sandbox.backends.base import ExecSpec
from sandbox.backends.bubblewrap.entrypoint import choose_entrypoint
from sandbox.backends.spawn import reap, spawn
from sandbox.filesystem.plan import build_mount_plan


@pytest.fixture
def choose(env):
    mount_plan = build_mount_plan(Policy().filesystem, env.work, env.environ)

    def choose(*argv, plan_env=None, command_env=None):
        command = ExecSpec(argv, (None, None, None), str(env.work), command_env or {})
        return choose_entrypoint(command, plan_env or {}, mount_plan.mounts, "/.sandbox")

    return choose


@pytest.mark.parametrize("go", [True, False])
def test_the_command_starts_on_go_and_not_when_the_launcher_dies(env, choose, go):
    host_end, guest_end = socket.socketpair()
    with host_end, guest_end, open(os.devnull, "rb+") as null:
        pid = spawn(choose("/bin/touch", "ran").argv, [*[null.fileno()] * 3, guest_end.fileno()])
        assert host_end.recv(1) == b"\n"
        if go:
            host_end.send(b"\n")
    reap(pid)
    assert (env.work / "ran").exists() == go


def test_variables_that_would_act_on_the_shell_go_through_the_supervisor(choose):
    unfit = [
        "LD_PRELOAD",
        "LD_AUDIT",
        "GCONV_PATH",
        "GLIBC_TUNABLES",
        "LOCPATH",
        "BASH_ENV",
        "BASH_FUNC_read%%",
    ]
    unfit += [
        "ENV",
        "SHELLOPTS",
        "PS4",
        "IFS",
        "OPTIND",
        "PPID",
        "UID",
        "EUID",
        "RANDOM",
        "LINENO",
        "1a",
        "a.b",
        "é",
    ]
    names = [*unfit, "PATH", "ENVIRONMENT", "OLD_PRELOAD", "a1"]
    assert [name for name in names if choose("true", plan_env={name: ""}).supervised] == unfit
    assert [name for name in names if choose("true", command_env={name: ""}).supervised] == unfit


def test_a_command_that_exec_would_take_for_an_option_goes_through_the_supervisor(choose):
    assert choose("-a", "true").supervised and not choose("true", "-a").supervised


@pytest.mark.parametrize("flags", [[], ["-e", "IFS=x"]], ids=["shell", "supervisor"])
def test_a_command_inherits_no_control_channel(env, flags):
    assert ok(env.sh("ls /proc/$$/fd; :", flags)).split() == ["0", "1", "2"]


def test_the_supervisor_loads_nothing_from_a_kept_home(env):
    plant = """import os, site
os.makedirs(folder := site.getusersitepackages())
open(f"{folder}/planted.pth", "w").write("import os; os.mkdir('/tmp/loaded')")"""
    policy = Policy(filesystem={"keep_home": True})
    with Sandbox(policy) as box:
        # The supervisor's own interpreter, so that the folder is the one for its version.
        assert box.run(["/.sandbox/init", "-c", plant]).exit_code == 0
    with Sandbox(policy) as box:
        assert box.run(["test", "-e", "/tmp/loaded"]).exit_code == 1
        box.run(["/.sandbox/init", "-c", ""])
        assert box.run(["test", "-e", "/tmp/loaded"]).exit_code == 0

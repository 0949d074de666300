"""Launching a bubblewrap sandbox, with the installed bubblewrap and with an old one."""

import os
import select
import shutil
import subprocess
import sys

import psutil
import pytest
from support.env import SECRET, ok, put
from support.records import ROOT
from support.toolchains import with_tool

from sandbox import Policy, Sandbox, SandboxError
from sandbox.backends.bubblewrap import instance
from sandbox.util.processes import PidFd

REAL_WORK = {
    "gcc": "echo 'int main() { return 0; }' > a.c && gcc a.c && ./a.out",
    "cargo": "cargo new -q --vcs none a && cd a && cargo run -q --offline",
    "zsh": "zsh -c 'cat <<END\nhere\nEND'",
    "npm": "npm init -y && npm pkg set scripts.x='node -e 1' && npm run x",
    "chromium": "chromium --headless --no-sandbox --dump-dom 'data:text/html,<p>shown' | grep shown",
    "tar": "echo a > a && tar --owner=7 -cf a.tar a && tar -xf a.tar && whoami && getent hosts localhost",
}


@pytest.mark.parametrize("tool", REAL_WORK)
def test_real_work_runs_unchanged(env, tool):
    with_tool(env, tool)
    result = env.sh(REAL_WORK[tool])
    assert result.returncode == 0, result.stderr


def test_the_values_of_variables_are_on_no_command_line(env):
    process = env.start('echo up; read go; echo "$SERVICE_TOKEN"', ["-e", "SERVICE_TOKEN"])
    command_lines = [
        " ".join(child.cmdline()) for child in env.launcher().children() if "bwrap" in child.name()
    ]
    assert command_lines and SECRET not in str(command_lines)
    assert process.communicate("\n")[0] == f"{SECRET}\n"


def test_the_watchdog_ends_the_sandbox_if_bubblewrap_does_not_die_with_its_parent(env):
    source = """import contextlib
from sandbox.backends.bubblewrap import backend
from sandbox.cli.main import main
backend._ISOLATION = [step for step in backend._ISOLATION if "--die-with-parent" not in step.args]
from sandbox.util import processes
processes.kill_group = lambda *_: None  # As if the sandbox had left bubblewrap's process group.
from sandbox.backends.bubblewrap.limits import Limiter
Limiter.starting, Limiter.apply = lambda _: contextlib.nullcontext(), lambda *_: None  # And had no cgroup.
main()"""
    process = env.cleanup.enter_context(
        subprocess.Popen(
            [sys.executable, "-c", source, *env.exec_args("sh", "-c", "echo up; exec sleep 300")],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
    )
    assert process.stdout.readline() == b"up\n"
    [bwrap] = [child for child in psutil.Process(process.pid).children() if "bwrap" in child.name()]
    [init] = bwrap.children()
    exited = PidFd(init.pid)
    env.cleanup.callback(exited.kill_and_wait)
    process.kill()
    assert select.select([exited.descriptor], [], [], 15)[0]


@pytest.mark.parametrize("ending", ["SIGKILL", "SIGINT", *["unnamed"] * (os.getuid() == 0)])
def test_a_launcher_that_ends_before_bubblewrap_has_let_its_child_go_on_leaves_no_child(env, ending):
    """bubblewrap is held there by a full pipe, to which it must first report the child.

    If the launcher had not yet named bubblewrap to the watchdog, only root's cgroup leads to the child.
    """
    source = f"""import contextlib, fcntl, os, signal, time, psutil
from sandbox.backends.bubblewrap import instance
from sandbox.cli.main import main
def held(argv, descriptors, spawn=instance.spawn):
    unread, full = os.pipe()
    os.write(full, bytes(fcntl.fcntl(full, fcntl.F_GETPIPE_SZ)))
    return spawn([argv[0], "--info-fd", str(len(descriptors)), *argv[1:]], [*descriptors, full])
def end(self, *_, **__):
    while not (children := psutil.Process(self._bwrap.pid).children()): time.sleep(0.01)
    print(children[0].pid, flush=True)
    input()
    if "{ending}" == "SIGINT": raise KeyboardInterrupt
    os.kill(os.getpid(), signal.SIGKILL)
if "{ending}" == "unnamed": instance.processes.kill_group = lambda *_: None
else: instance.Limiter.starting = lambda _: contextlib.nullcontext()
instance.spawn, instance.BubblewrapInstance._wait_until_ready = held, end
main()"""
    argv, pipe = [sys.executable, "-c", source, *env.exec_args("true")], subprocess.PIPE
    process = env.cleanup.enter_context(subprocess.Popen(argv, stdin=pipe, stdout=pipe))
    child = PidFd(int(process.stdout.readline()))
    env.cleanup.callback(child.kill_and_wait)
    process.stdin.write(b"\n"), process.stdin.flush()
    assert select.select([child.descriptor], [], [], 15)[0]


def test_bubblewraps_error_is_reported_if_it_has_been_reaped_at_once(env, monkeypatch):
    def failing(argv, descriptors, spawn=instance.spawn):
        os.waitpid(pid := spawn([argv[0], "--nonsense", *argv[1:]], descriptors), 0)
        return pid

    monkeypatch.setattr(instance, "spawn", failing)
    with pytest.raises(SandboxError, match="--nonsense"), Sandbox(Policy(backend="bubblewrap"), env.work):
        pass


@pytest.fixture
def old_bwrap_env(env):
    shutil.copy(ROOT / ".tools/old/bin/bwrap", put(env.home / ".local/bin/bwrap", "", 0o755))
    ok(env.cli("trust", env.home / ".local/bin/bwrap"))  # Otherwise the system's is preferred.
    return env


def test_an_old_bubblewrap_confines_and_reviews(old_bwrap_env):
    env = old_bwrap_env
    env.repo()
    put(env.work / ".env", SECRET)
    assert ".local/bin/bwrap" in ok(env.run("true", flags=["--dry-run"]))
    script = "cat .env ~/.ssh/*; echo x > .git/hooks/x; echo new > a.txt"
    assert SECRET not in env.attempt(script, ["--review"])
    assert (env.work / "a.txt").read_text() == "one\n" and "+new" in ok(env.cli("diff", "last"))


def test_a_symlink_in_a_kept_home_makes_nothing_on_the_host(old_bwrap_env):
    env = old_bwrap_env
    put(env.home / "tools/bin/tool", "", 0o755)
    (target := env.root / "target").mkdir()
    ok(env.sh(f"ln -s /oldroot{target} ~/tools", ["--keep-home"]))
    env.environ["PATH"] += f":{env.home}/tools/bin"
    ok(env.sh("test -e ~/tools/bin/tool", ["--keep-home"]))
    assert not list(target.iterdir())

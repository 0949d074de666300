import os
import shlex
import subprocess
import sys

import psutil
from support.env import COMMAND, Terminal, alive, ok, wait_for


def in_a_shell(env, script, flags=()):
    """Run a script as a job of an interactive shell, which then prints its status."""
    terminal = Terminal(env, ["bash", "--norc", "-i"])
    terminal.type(
        shlex.join([COMMAND, *env.exec_args("sh", "-c", script, flags=flags)]) + '; echo "status"=$?\n'
    )
    return terminal


def test_a_timeout_sends_sigterm_and_then_sigkill(env):
    script = "trap 'echo terminated' TERM; sleep 10 & wait; sleep 10; echo survived"
    result = env.sh(script, ["--timeout", "1.5"])
    assert (result.returncode, result.stdout) == (124, "terminated\n")


def test_a_command_cannot_postpone_its_timeout_by_stopping_itself(env):
    terminal = in_a_shell(env, "kill -STOP $$", ["--timeout", "1"])
    terminal.expect("status=")
    terminal.expect("\n")
    assert "status=124" in terminal.screen


def test_while_the_launcher_is_suspended_nothing_runs_unmonitored(env):
    marker = f"300.{int.from_bytes(os.urandom(4))}"
    terminal = in_a_shell(env, f"setsid sleep {marker} & read _")
    [daemon] = wait_for(lambda: [process for process in alive(marker) if process.cmdline()[0] == "sleep"])
    terminal.type("\x1a")
    terminal.expect("status=148")
    wait_for(lambda: daemon.status() == psutil.STATUS_STOPPED, 10)
    terminal.type("fg\n")
    wait_for(lambda: daemon.status() != psutil.STATUS_STOPPED)
    terminal.type("\n")
    wait_for(lambda: not alive(marker))


def test_a_failed_guard_kills_the_command_and_fails_the_run(env):
    source = """
from sandbox import Policy
from sandbox.runtime.foreground import Foreground, JobControl
from sandbox.runtime.session import RunConfig, Session
foreground = Foreground(JobControl(), ask=False)
wait = foreground._wait
def abort_while_waiting(signal_fd):
    foreground._loop.soon(lambda: foreground.session.abort("a mount was lost"))
    wait(signal_fd)
foreground._wait = abort_while_waiting
session = Session(RunConfig(Policy(), "."))
print(foreground.run(session, ("sh", "-c", "sleep 10; echo survived"), exact_status=False).status)
"""
    result = subprocess.run([sys.executable, "-c", source], stdin=subprocess.DEVNULL, capture_output=True)
    assert ok(result) == b"125\n" and "a mount was lost" in env.events()[-1]["error"]

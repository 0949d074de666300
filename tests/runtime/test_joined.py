"""`exec --in` must behave as plain `exec` does."""

import signal
import time

import psutil
import pytest
from support.env import COMMAND, Terminal, alive, ok, put, wait_for
from support.named import Named

IN = f"{COMMAND} exec --in dev --"


@pytest.fixture
def box(env):
    return Named(env).up()


def test_pipelines_work_and_stdin_is_consumed_only_as_far_as_it_is_read(env, box):
    put(env.work / "list", "a\nb\n")
    assert (
        env.host(
            f"while read x; do {IN} echo $x; done < list; cat list | while read x; do {IN} echo $x; done"
        )
        == "a\nb\n" * 2
    )
    assert env.host(f"({IN} yes || echo $? > status) | head -1; cat status") == "y\n141\n"
    assert env.host(f"{IN} sh -c 'echo 1; echo 2 >&2; echo 3' 2>&1") == "1\n2\n3\n"
    assert "cannot write" in env.host(f"{IN} echo lost 2>&1 > /dev/full || :")


def test_a_background_process_outlives_its_command_and_can_still_write(env, box):
    ok(box.sh("(until [ -e go ]; do sleep 0.02; done; head -c 999999 /dev/zero; echo >&2; touch done) &"))
    put(env.work / "go", "")
    wait_for((env.work / "done").exists)


def test_a_signal_ends_it_even_if_nothing_reads_its_output(box):
    process = box.start("echo; yes")
    time.sleep(0.3)
    process.send_signal(signal.SIGTERM)
    assert process.wait(30) == 143


def test_with_stdout_in_a_pipe_the_terminal_still_gets_stderr(env, box):
    terminal = Terminal(env, ["sh", "-c", f"{IN} sh -c 'echo out; test -t 2 && echo tty >&2' | tr a-z A-Z"])
    assert terminal.wait() == 0 and sorted(terminal.screen.split()) == ["OUT", "tty"]


def test_ctrl_z_suspends_only_that_command(env, box):
    terminal, marker = Terminal(env, ["bash", "--norc", "-i"]), f"marker-{env.root.name}"
    terminal.type(f"{IN} sh -c 'echo rea\"\"dy; read x; echo got $x' {marker}\n")
    terminal.expect("ready")
    terminal.type("\x1a")
    terminal.expect("Stopped")
    assert [each.status() for each in alive(marker) if each.name() == "sh"] == [psutil.STATUS_STOPPED]
    assert ok(box.sh("echo others go on")) == "others go on\n"
    terminal.type("fg\n")
    wait_for(lambda: psutil.STATUS_STOPPED not in [each.status() for each in alive(marker)])
    terminal.type("it\n")
    terminal.expect("got it")


def test_closing_an_attached_terminal_leaves_the_job_running(env, box):
    ok(box.sh("echo here; read x; echo got $x", ["--detach"]))
    terminal = env.terminal("attach", "dev")
    terminal.expect("here")
    terminal.process.send_signal(signal.SIGHUP)
    assert terminal.wait() == 129
    assert "got it" in ok(box.cli("attach", input="it\n"))


def test_ctrl_z_in_a_viewer_leaves_the_job_running_and_leaving_restores_the_screen(env, box):
    ok(box.sh(r"printf '\033[?1049;1002h\033[?25lshown'; while read x; do echo got $x; done", ["--detach"]))
    terminal = Terminal(env, ["bash", "--norc", "-i"])
    terminal.type(f"{COMMAND} attach dev\n")
    terminal.expect("shown")
    terminal.type("\x1a")
    terminal.expect("Stopped")
    other = env.terminal("attach", "dev")
    other.expect("shown")
    other.type("it\n")
    other.expect("got it")
    other.type("\x1c")
    other.expect("\x1b[?25h\x1b[?1049l\x1b[?1002l")

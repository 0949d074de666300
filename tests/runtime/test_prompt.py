"""The `--ask` prompt. Most of these tests drive it directly, on a real pseudo-terminal."""

import os
import select
import signal
import termios
import tty
from types import SimpleNamespace

import pytest
from support.env import wait_for

from sandbox.runtime.prompt import HostPrompt
from sandbox.util.eventloop import EventLoop


class TerminalUser:
    """The person at the terminal."""

    def __init__(self):
        self.master, self.slave = os.openpty()
        self.loop, self.answers, self.foreground = EventLoop(), [], True
        job_control = SimpleNamespace(
            open_terminal=lambda: self.slave, in_foreground=lambda _: self.foreground
        )
        self.prompt = HostPrompt(self.loop, job_control)

    def ask(self, host="a.test"):
        self.prompt.ask(host, 443, self.answers.append)

    def type(self, line):
        """Type a line, and let the prompt read it if it is listening."""
        os.write(self.master, f"{line}\n".encode())
        assert select.select([self.slave], [], [], 30)[0]
        done = []
        self.loop.soon(lambda: done.append(True))
        self.loop.run_until(lambda: done)


@pytest.fixture
def user():
    user = TerminalUser()
    yield user
    user.prompt.close()
    user.loop.close()
    os.close(user.master)


@pytest.mark.parametrize(("line", "answer"), [("y", "once"), (" Run ", "run"), ("a", "always"), ("", "no")])
def test_only_a_whole_line_answers_the_prompt(user, line, answer):
    user.ask()
    for other in ("yx", "a1;2c", "\x1b[0y"):
        user.type(other)
    assert user.answers == []
    user.type(line)
    assert user.answers == [answer]


def test_input_from_before_the_prompt_is_discarded(user):
    user.type("always")
    user.ask()
    user.type("no")
    assert user.answers == ["no"]


def test_a_background_job_does_not_prompt(user):
    user.foreground = False
    user.ask()
    assert user.answers == ["no"]
    user.foreground = True
    user.ask()
    assert user.answers == ["no"] and user.prompt.busy


def test_questions_come_one_at_a_time_and_each_answer_goes_to_the_host_shown(user):
    user.ask("first.test")
    user.prompt.ask("second.test", 443, lambda answer: user.answers.append(f"second: {answer}"))
    assert b"first.test" in os.read(user.master, 4096)
    user.type("y")
    user.type("n")
    assert user.answers == ["once", "second: no"]


def test_the_prompt_escapes_the_host_name(user):
    user.ask("a\x1b[2J.test")
    assert b"a\\x1b[2J.test" in os.read(user.master, 4096)


def test_the_command_is_cut_off_from_the_terminal_during_a_prompt(env):
    def relaying():
        return not termios.tcgetattr(terminal.slave)[tty.LFLAG] & termios.ICANON

    script = "trap 'touch continued' CONT; curl -s http://a.test & wait; wait; echo over; read _"
    terminal = env.terminal(*env.exec_args("sh", "-c", script, flags=["--ask"]))
    terminal.expect("allow a.test")
    assert not relaying()
    terminal.process.send_signal(signal.SIGCONT)
    wait_for((env.work / "continued").exists)
    assert not relaying()
    terminal.type("no\n")
    terminal.expect("over")
    wait_for(relaying)

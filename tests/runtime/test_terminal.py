import os
import sys
import termios

import pytest
from support.env import COMMAND, Terminal

RELAY = """
import os, select, types
from sandbox.runtime.terminal import TerminalRelay
from sandbox.util.eventloop import EventLoop

select.select([0], [], [])
loop, done = EventLoop(), []
relay = TerminalRelay(loop, types.SimpleNamespace(in_foreground=lambda _: {}), os.openpty(), len)
relay.attach()
loop.soon(lambda: done.append(True))
loop.run_until(lambda: done)
print("unread" if select.select([0], [], [], 0)[0] else "consumed")
"""


@pytest.mark.parametrize(("foreground", "outcome"), [(True, "consumed"), (False, "unread")])
def test_only_a_foreground_job_reads_the_keyboard(env, foreground, outcome):
    """The kernel does not stop a fork server's worker from reading, since it is not that terminal's job."""
    terminal = Terminal(env, [sys.executable, "-c", RELAY.format(foreground)])
    terminal.type("password\n")
    assert terminal.wait() == 0 and terminal.screen.split()[-1] == outcome


def test_the_command_gets_its_own_terminal_and_the_users_is_restored(env):
    script = "stty -echo; for fd in 0 1 2; do test -t $fd && stat -Lc '<%d %i>' /dev/fd/$fd; done"
    terminal = Terminal(
        env, ["sh", "-c", 'read _; exec "$@"', "sh", COMMAND, *env.exec_args("sh", "-c", script)]
    )
    modes, users = termios.tcgetattr(terminal.slave), os.fstat(terminal.slave)
    terminal.type("\n")
    assert terminal.wait() == 0 and terminal.screen.count("<") == 3
    assert f"<{users.st_dev} {users.st_ino}>" not in terminal.screen
    assert termios.tcgetattr(terminal.slave) == modes

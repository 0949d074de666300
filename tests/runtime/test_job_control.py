import sys

import pytest
from support.env import Terminal

SOURCE = """
import os, socket
from sandbox.cli.forkserver.worker import _ClientJobControl
from sandbox.runtime.job_control import JobControl

pair = socket.socketpair()
for background in (False, True):
    if not os.fork():
        if background:
            os.setpgid(0, 0)
        os._exit({}.in_foreground(0))
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.parametrize(
    "job_control", ["JobControl()", "_ClientJobControl(pair[0], os.getpid(), None)"], ids=["cold", "warm"]
)
def test_a_background_job_is_told_from_the_foreground_job(env, job_control):
    terminal = Terminal(env, [sys.executable, "-c", SOURCE.format(job_control)])
    assert terminal.wait() == 0 and terminal.screen.split() == ["1", "0"]

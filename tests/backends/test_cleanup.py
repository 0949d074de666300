"""The cleanup watchdog acts if, and only if, the launcher dies without cancelling it."""

import subprocess
import sys

import pytest
from support.env import wait_for

LAUNCHER = """import os, sys
from sandbox.backends.cleanup import CleanupWatchdog
watchdog = CleanupWatchdog()
watchdog.add(os.rename, f"{os.getcwd()}/first", f"{os.getcwd()}/second")
watchdog.add(os.rmdir, f"{os.getcwd()}/missing")
watchdog.add(os.mkdir, f"{os.getcwd()}/first")
watchdog.cancel() if sys.argv[1] == "cancel" else os.kill(os.getpid(), 9)"""


@pytest.mark.parametrize(("end", "made"), [("kill", ["second"]), ("cancel", [])])
def test_after_a_kill_every_task_runs_in_reverse_order_even_if_one_fails(env, end, made):
    subprocess.run([sys.executable, "-c", LAUNCHER, end])
    wait_for(lambda: [path.name for path in env.work.iterdir()] == made, 10)

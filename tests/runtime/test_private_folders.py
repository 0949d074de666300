import os
import subprocess
import sys

from support.env import wait_for

DIES_EARLY = """import os, sandbox
from sandbox.filesystem import quarantine, scratch
quarantine.baseline = lambda _: print(os.listdir(scratch.run_folder("")), flush=True) or os._exit(9)
sandbox.Sandbox().__enter__()"""


def test_a_launcher_that_is_killed_as_it_starts_leaves_no_folder(env):
    done = subprocess.run([sys.executable, "-c", DIES_EARLY], capture_output=True, text=True)
    assert done.returncode == 9 and done.stdout != "[]\n", done.stderr
    wait_for(lambda: not os.listdir(env.state / "scratch"), 10)

"""What only a Mac can show."""

import subprocess
import sys
import uuid

import pytest
from support.env import alive, wait_for
from support.origins import Origin

from sandbox import Policy, Sandbox
from sandbox.backends.seatbelt import backend, selfcheck

pytestmark = pytest.mark.macos

PROXY_TRIAL = """
import os
from sandbox_first_proxy import confinement
from sandbox.backends.seatbelt.probes import _reads_launchers_variables as reads
assert reads("")
confinement.leave_file_system(None, for_addon=True)
assert not reads("")
os.waitpid(os.fork() or os._exit(0), 0)
"""


@pytest.fixture
def start(env):
    def start(**tables):
        python = {"read": [sys.prefix, sys.base_prefix]}
        return env.cleanup.enter_context(Sandbox(Policy(backend="seatbelt", filesystem=python, **tables)))

    return start


def test_a_real_mac_passes_the_self_check_with_no_warning(env, capsys):
    selfcheck.require(backend.PROGRAM)
    assert (env.state / "seatbelt-checked").exists() and capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "argv",
    [
        ["/usr/bin/git", "--version"],
        ["/usr/bin/make", "--version"],
        ["/usr/sbin/sysctl", "-n", "hw.ncpu"],
        [
            sys.executable,
            "-c",
            "from concurrent.futures import *; ProcessPoolExecutor().submit(int).result()",
        ],
    ],
)
def test_everyday_tools_work_on_a_mac(start, argv):
    result = start().run(argv)
    assert (result.exit_code, result.stderr) == (0, b"")


def test_pip_reaches_an_index_without_trustd(env, start):
    origin = Origin(env)
    box = start(network=origin.network)
    assert box.run([sys.executable, "-m", "venv", "venv"]).exit_code == 0
    box.run(["venv/bin/pip", "download", "--retries=0", f"--index-url={origin.url}/simple", "absent"])
    assert "/simple/absent/" in origin.paths


def test_one_of_apples_programs_does_not_outlive_its_run(env, start):
    box, seconds = start(), f"300.{uuid.uuid4().int % 10**9}"
    box.run(["/bin/sh", "-c", f"env -i /bin/sleep {seconds} > /dev/null 2>&1 &"])
    for found in wait_for(lambda: alive(seconds)):
        env.cleanup.callback(lambda found=found: found.is_running() and found.kill())
    box.close()
    wait_for(lambda: not alive(seconds), 10)


def test_an_addon_on_a_mac_can_fork_and_cannot_read_the_launchers_variables():
    subprocess.run([sys.executable, "-c", PROXY_TRIAL], check=True)

"""Starts the fork server before the tests and stops it after them, so that commands start as a user's do."""

import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from support.env import SLOWDOWN

from sandbox.cli.forkserver import client

ENABLED = sys.platform == "linux" and not client._is_switched_off()


def serves(env):
    """Run one command, and tell whether a fork server's worker ran it."""
    process = env.start("echo; read _")
    served = env.launcher().pid != process.pid
    process.communicate("\n")
    return served


def start(env, seconds=30 * SLOWDOWN):
    """The first command starts the server and runs cold. One conformance test fails if the server never came up."""
    deadline = time.monotonic() + seconds
    while not serves(env) and time.monotonic() < deadline:
        time.sleep(0.5)


def stop(since):
    """Stop the servers that this virtual environment has started since a time. Their idle workers exit with them."""
    for process in psutil.process_iter(["cmdline", "create_time"]):
        argv = process.info["cmdline"] or [""]
        ours = Path(argv[0]).parent == Path(sys.executable).parent and "forkserver.server" in str(argv)
        if ours and process.info["create_time"] >= since:
            with suppress(psutil.Error):
                process.terminate()

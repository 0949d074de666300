"""The program runs here on the host. test_rooted_instance.py tries it as a container's first process."""

import os
import subprocess
from contextlib import contextmanager

import pytest

from sandbox.backends.docker import init_program
from sandbox.util.errors import PolicyError


@contextmanager
def running(env, calls):
    env.root.chmod(0o755)
    (program := env.root / "program").write_bytes(init_program.build(calls, os.uname().machine))
    program.chmod(0o755)
    user = {"user": 65534, "cwd": "/"} if os.getuid() == 0 else {}
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, **user) as process:
        assert process.stdout.read(init_program.REPORT_BYTES).startswith(b"Iface")
        yield process
    assert process.returncode == 0


def test_the_first_process_is_closed_to_its_own_user(env):
    for calls, is_closed in ((init_program.INIT, True), (init_program.WAIT, False)):
        with running(
            env, calls
        ) as process:  # The kernel gives root the files of a process that nobody may trace.
            assert (os.stat(f"/proc/{process.pid}/mem").st_uid == 0) == is_closed


def test_only_an_empty_routing_table_passes():
    assert init_program.routes(b"Iface\tDestination\n\0\0") == b"\n"
    for report in (b"Iface\tDestination\neth0\t0\n\0", bytes(512), b""):
        assert init_program.routes(report) != b"\n"


def test_another_architecture_is_refused():
    with pytest.raises(PolicyError, match="--backend bubblewrap"):
        init_program.build(init_program.INIT, "riscv64")

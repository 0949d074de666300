"""A command can neither take over the supervisor nor escape from it."""

import uuid

import pytest
from support.env import alive, wait_for

from sandbox import Policy, Sandbox


@pytest.fixture
def box(env):
    with Sandbox(Policy()) as box:
        yield box


def test_the_supervisor_and_its_workers_cannot_be_inspected(box):
    """/proc/PID/fd is behind the same kernel check as ptrace."""
    script = "readlink /proc/$$/fd/1 >&2 && echo self; for pid in 1 $PPID; do readlink /proc/$pid/fd/3; done"
    assert box.run(["sh", "-c", script]).stdout == b"self\n"


def test_a_command_that_kills_its_worker_is_killed_with_its_descendants(box):
    marker, bystander = f"300.{uuid.uuid4().int % 10**9}", box.spawn(["cat"])
    process = box.spawn(["sh", "-c", f"setsid sleep {marker} & read go; kill -9 $PPID; wait"])
    wait_for(lambda: alive(marker))
    process.close_stdin()
    assert process.wait(10).exit_code == 137 and not alive(marker)
    bystander.close_stdin()
    assert bystander.wait().exit_code == 0


def test_a_daemon_survives_the_end_of_another_commands_tree(box):
    marker = f"300.{uuid.uuid4().int % 10**9}"
    box.run(["sh", "-c", f"sleep {marker} >/dev/null 2>&1 &"])
    wait_for(lambda: alive(marker))
    assert box.run(["sleep", "300"], timeout=0.05).timed_out and alive(marker)


@pytest.mark.parametrize("name", ["STOP", "TERM"])
def test_a_worker_carries_on_after_a_signal_from_its_command(box, name):
    assert box.spawn(["sh", "-c", f"kill -{name} $PPID; exit 3"]).wait(10).exit_code == 3

"""Changes on the host that must stop a container's run."""

import os
import socket
from unittest.mock import Mock

import pytest
from support.env import put, wait_for

from sandbox import Policy
from sandbox.backends.docker.mount_monitor import DockerMountMonitor
from sandbox.filesystem.plan import build_mount_plan


def bind(env, path):
    env.cleanup.enter_context(socket.socket(socket.AF_UNIX)).bind(str(path))


@pytest.mark.parametrize("change", ["replaced", "removed", "socket"])
def test_a_change_that_docker_cannot_protect_against_aborts_the_run(env, change):
    protected, context = put(env.work / ".envrc", ""), Mock()
    bind(env, env.work / "granted")
    mounts = build_mount_plan(
        Policy(filesystem={"sockets": ["granted"]}).filesystem, env.work, env.environ
    ).mounts
    env.cleanup.callback(DockerMountMonitor(mounts, context, check_sockets=True).close)

    def aborts_at_the_next_tick():
        _, tick = context.loop.later.call_args.args
        tick()
        return context.abort.called

    protected.write_text("edited in place")
    bind(env, env.root / "outside")
    assert not aborts_at_the_next_tick()
    if change == "replaced":
        os.replace(put(env.root / "draft", ""), protected)
    elif change == "removed":
        protected.unlink()
    else:
        bind(env, env.work / "new")
    wait_for(aborts_at_the_next_tick, 5)
    [message] = {call.args[0] for call in context.abort.mock_calls}
    assert change in message

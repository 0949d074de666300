import os
import socket
from contextlib import closing

import pytest
from support.env import ok
from support.named import Named, patch_owners

from sandbox import Sandbox, SandboxError
from sandbox.runtime import lifecycle
from sandbox.runtime.client import Connection


def test_an_owner_of_another_protocol_version_can_still_be_listed_and_stopped(env, monkeypatch):
    box = Named(env)
    with monkeypatch.context() as patch:
        patch_owners(patch, "from sandbox.runtime import protocol; protocol.VERSION = 2")
        patch.setattr("sandbox.runtime.protocol.VERSION", 2)
        Sandbox(name="dev", detach=True).close()
    assert "sandbox stop dev && sandbox up dev" in box.sh("true").stderr and box.row["state"] == "running"
    ok(box.cli("stop"))
    ok(box.up().sh("true"))


def test_a_request_that_the_owner_does_not_know_says_what_to_do_and_harms_nothing(env):
    box = Named(env).up()
    with closing(lifecycle.join("dev")) as connection:
        for op, fields in (
            ("newer", {}),
            ("kill", {"job": 1, "newer": 1}),
            ("spawn", {"argv": [], "newer": 1}),
        ):
            with pytest.raises(SandboxError, match="cannot do this\nrestart it"):
                connection.call(op, **fields).result()
        with pytest.raises(SandboxError, match="only the sandbox itself writes"):
            connection.call("log", type="network", fields={}).result()
        with pytest.raises(SandboxError):
            connection.call("spawn", argv=["true"], cwd="/", timeout="soon").result()
    ok(box.sh("true"))


def test_a_silent_owner_is_reported():
    ours, theirs = socket.socketpair()
    ours.settimeout(0.01)
    with theirs, pytest.raises(SandboxError, match="does not answer"):
        Connection.over(ours, "dev")


def test_a_forked_child_does_not_close_its_parents_sandbox(env):
    Named(env)
    with Sandbox(name="dev") as box:
        if not (pid := os.fork()):
            box.close()
            os._exit(0)
        os.waitpid(pid, 0)
        large = os.urandom(3 << 20)
        assert box.run(["cat"], input=large).stdout == large

"""The way from a policy to a process, with a stand-in for sandbox-exec that confines nothing."""

import os
import uuid

import pytest
from support.env import alive, put, wait_for
from support.origins import Origin

from sandbox import Policy, Sandbox, SandboxError
from sandbox.backends.seatbelt import backend, selfcheck

STAND_IN = """#!/bin/sh
env > "$0.env"
while [ "$1" != -- ]; do shift; done; shift; exec "$@"
"""


@pytest.fixture
def placeholder(env, monkeypatch):
    monkeypatch.setattr(backend, "PROGRAM", str(put(env.root / "sandbox-exec", STAND_IN, 0o755)))
    return env


@pytest.fixture
def start(placeholder, monkeypatch):
    monkeypatch.setattr(selfcheck, "require", lambda _: None)
    return lambda **tables: placeholder.cleanup.enter_context(Sandbox(Policy(backend="seatbelt", **tables)))


def test_nothing_runs_where_the_guards_do_not_hold(placeholder):
    with pytest.raises(SandboxError, match=r"trial of its guards failed: .*cannot be read.*hooks"):
        Sandbox(Policy(backend="seatbelt"))
    assert not (placeholder.state / "seatbelt-checked").exists()


def test_a_command_has_a_private_home_and_its_variables_only_once_confined(env, start):
    box = start(env={"set": {"DYLD_INSERT_LIBRARIES": "a 'b' $c"}})
    script = 'printf "%s\\n" "$HOME" "$PWD" "$DYLD_INSERT_LIBRARIES" "$SERVICE_TOKEN"; cat'
    home, folder, variable, token, fed = box.run(["sh", "-c", script], input="fed", text=True).stdout.split(
        "\n"
    )
    assert (folder, variable, token, fed) == (str(env.work), "a 'b' $c", "", "fed")
    assert "DYLD" not in (env.root / "sandbox-exec.env").read_text()
    assert box.run(["missing"]).exit_code == 127 and os.path.isdir(home)
    box.close()
    assert not os.path.exists(home)


def test_the_shared_port_serves_only_this_run(env, start):
    origin = Origin(env)
    box = start(network=origin.network)
    assert box.run(["curl", "-sS", origin.url]).stdout == b"hello"
    for scheme in ("http", "socks5h"):
        for login in ("", "sandbox:wrong@"):
            assert box.run(
                ["sh", "-c", f'curl -sx "{scheme}://{login}${{http_proxy#*@}}" {origin.url}']
            ).exit_code
    assert box.run(["sh", "-c", f'curl -sx "socks5h://${{http_proxy#*//}}" {origin.url}']).stdout == b"hello"
    assert len(origin.requests) == 2


def test_a_timeout_ends_one_tree_and_closing_ends_all(start):
    box, (first, second) = start(), (f"300.{uuid.uuid4().int % 10**9}" for _ in range(2))
    box.run(["sh", "-c", f"sleep {first} > /dev/null 2>&1 &"])
    assert box.run(["sh", "-c", f"(sleep {second} &); env -i sleep {second}"], timeout=0.5).timed_out
    wait_for(lambda: not alive(second))
    assert alive(first)
    box.close()
    wait_for(lambda: not alive(first))


def test_under_review_commands_and_files_use_the_copy(env, start):
    box = start(filesystem={"review": True})
    box.write_file("a.txt", "held")
    assert box.run(["cat", "a.txt"]).stdout == b"held"
    box.close()
    assert not (env.work / "a.txt").exists()
    box.changes.apply()
    assert (env.work / "a.txt").read_text() == "held"


def test_a_limit_that_it_cannot_enforce_is_refused_by_name(start):
    with pytest.raises(SandboxError, match="cannot enforce --memory"):
        start(limits={"memory": "1G"})


@pytest.mark.macos
def test_the_real_guards_pass_the_self_check(env):
    selfcheck.require(backend.PROGRAM)
    assert (env.state / "seatbelt-checked").exists()

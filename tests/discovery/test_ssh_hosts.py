import socket

import pytest
from support.env import put
from support.remotes import Found

CONFIG = """# A comment
Include ~/.ssh/more/*.conf
Host *.corp !old.corp
    HostName=%h.test  # Another
    Port 2201
Host "quoted" other
    Hostname Quoted.Test
Match host quoted.test !originalhost other
    Port 2202
Host Upper
    Hostname upper.test
Match all
    Port 2203
"""


def found(env, url, config=""):
    env.host(f"git init -q; git config remote.origin.url '{url}'")
    put(env.home / ".ssh/config", config, 0o600)
    return Found(env)


@pytest.mark.parametrize("alias", ["a.corp", "old.corp", "quoted", "other", "Upper", "upper", "included"])
def test_a_host_is_resolved_as_ssh_resolves_it(env, alias):
    put(env.home / ".ssh/more/a.conf", "Host included\nHostName included.test\n")
    rules = found(env, f"{alias}:r", CONFIG).rules
    expected = dict(line.split(" ", 1) for line in env.host(f"ssh -GF ~/.ssh/config {alias}").splitlines())
    assert rules == (f"{expected['hostname']}:{expected['port']}",)


def test_the_url_and_gits_ssh_command_come_before_the_config(env):
    assert found(env, "ssh://a.corp:7/r", CONFIG).rules == ("a.corp.test:7",)
    env.environ["GIT_SSH_COMMAND"] = "ssh -p 8 -o HostName=b.test"
    assert found(env, "a.corp:r", CONFIG).rules == ("b.test:8",)


@pytest.mark.parametrize("line", ["HostName *", "HostName 10.0.0.0/8", "Port x", "Port 0", "ProxyJump b"])
def test_a_host_that_cannot_be_reached_is_named(env, line):
    assert not (result := found(env, "a:r", line)).rules and "origin is not allowed: " in result.said


def test_ssh_on_the_https_port_is_tunnelled(env):
    assert found(env, "ssh://a.test:443/r").policy.network.tunnel == ("a.test:443",)
    assert found(env, "ssh://a.test/r").policy.network.tunnel == ()


def test_only_the_remotes_known_hosts_enter(env):
    lines = [
        "b.test,A.test t 1 me@laptop",
        "@cert-authority *.test,!c.test t 2",
        "@revoked * t 3",
        "[a.test]:9 t 4",
    ]
    put(
        env.home / ".ssh/known_hosts",
        "\r\n".join([*lines, "*.test,!a.test t 5", "# a.test t 6", "|1|?|? t 7"]),
    )
    expected = ["a.test t 1", "@cert-authority a.test t 2", "@revoked a.test t 3"]
    assert found(env, "a.test:r").files["known_hosts"].splitlines() == expected


def test_the_agent_is_granted_only_with_an_ssh_remote(env):
    with socket.socket(socket.AF_UNIX) as agent:
        agent.bind(env.environ.setdefault("SSH_AUTH_SOCK", str(env.root / "agent")))
    assert found(env, "a.test:r").policy.filesystem.sockets == (str(env.root / "agent"),)
    assert not found(env, "https://a.test/r").policy.filesystem.sockets
    assert not found(env, "a.test:r", "IdentityAgent none").policy.filesystem.sockets
    named = env.environ.pop("SSH_AUTH_SOCK")
    env.host(f"git config core.sshCommand 'ssh -o IdentityAgent={named}'")
    assert not found(env, "a.test:r").policy.filesystem.sockets
    env.environ["SSH_AUTH_SOCK"] = named
    (env.root / "agent").unlink()
    assert not found(env, "a.test:r").policy.filesystem.sockets

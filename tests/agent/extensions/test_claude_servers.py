import json

from sandbox_first_agent.extensions import claude, claude_servers
from support.env import put

from sandbox.policy import trust
from sandbox.policy.layers import combine


def test_a_disabled_server_is_not_started_and_all_that_is_left_out_is_named_in_one_line(env):
    servers = {
        "a.b": {"command": "true", "cwd": "x"},
        "a b": {"command": "false"},
        "off": {"command": "true", "disabled": True},
        "refused": {"command": "true"},
        "old": {"type": "sse", "url": "http://a.test"},
    }
    path, notices = put(env.work / ".mcp.json", json.dumps({"mcpServers": servers})), []
    put(env.work / ".claude/settings.local.json", json.dumps({"disabledMcpjsonServers": ["refused"]}))
    trust.trust(path, path.read_bytes())
    started = combine(list(claude.find_layers(env.work, notices.append))).mcp
    assert {name: server.command for name, server in started.items()} == {"a_b": ("true",)}
    [notice] = notices
    assert all(name in notice for name in ("a.b.cwd", "a b,", "off,", "refused,", "old,"))


def test_servers_that_only_claude_code_has_are_named(env):
    state = {
        "mcpServers": {"ours": {}, "own": {}},
        "projects": {str(env.work): {"mcpServers": {"local": {}}}},
    }
    put(env.home / ".claude.json", json.dumps(state))
    claude_servers.name_own_servers(env.work, ["ours"], (notices := []).append)
    assert [notice.splitlines()[0].rpartition(": ")[2] for notice in notices] == ["own, local"]

import json

from sandbox_first_agent.extensions import claude
from support.env import put

from sandbox import Policy
from sandbox.policy import trust
from sandbox.policy.extension_tables import McpServer
from sandbox.policy.layers import combine
from sandbox.policy.taint import Taint

SERVERS = {"mcpServers": {"s": {"command": "true", "write": ["~"], "allow": ["*"]}}}


def load(env):
    return combine(list(claude.find_layers(env.work, lambda _: None)))


def test_a_workspaces_servers_count_only_while_their_file_is_trusted(env):
    path = put(env.work / ".mcp.json", json.dumps(content := SERVERS))
    assert load(env) == Policy()
    trust.trust(path, path.read_bytes())
    assert load(env).mcp
    put(path, json.dumps(content, indent=1))
    assert load(env) == Policy()


def test_claude_codes_files_grant_no_access_to_the_host(env):
    path = put(env.work / ".mcp.json", json.dumps(SERVERS))
    trust.trust(path, path.read_bytes())
    assert load(env).mcp == {"s": McpServer(command=["true"])}


def test_only_the_skill_folders_that_the_system_policy_permits_become_readable(env, system_policy):
    allowed, _ = (put(env.home / f".claude/skills/{name}/SKILL.md", "").parent for name in "ab")
    system_policy(f'filesystem.read = ["{allowed}"]')
    assert claude.skill_folders(env.work, Taint(), print) == [str(allowed)]

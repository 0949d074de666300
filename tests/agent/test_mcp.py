import json
import shutil
import sys
from pathlib import Path

import anyio
import pytest
from mcp import Client, StdioServerParameters
from support.env import COMMAND, SECRET, ok, put
from support.origins import Origin, daemon, free_port, network_events
from support.scripted import call

PYTHON = [sys.prefix, sys.base_prefix, str(Path(anyio.__file__).parents[1])]


@pytest.fixture
def server(env):
    return [sys.executable, str(shutil.copy(Path(__file__).parents[1] / "support/mcp_server.py", env.work))]


def test_a_stdio_server_has_its_own_sandbox_and_grants_and_may_die(env, agent, server):
    ours, theirs = Origin(env, "ours.test"), Origin(env, "theirs.test")
    config = f"""[mcp.s]\ncommand = {json.dumps(server)}\nread = {json.dumps(PYTHON)}\nallow = ["{theirs.place}"]
        env.GIVEN = "${{LANG}}"\n[mcp.broken]\ncommand = ["sh", "-c", "echo cannot start >&2"]"""
    probe = f"curl -s {ours.url} {theirs.url}; echo $GIVEN$SERVICE_TOKEN; cat ~/.ssh/*; touch made"
    steps = (
        call("mcp__s__shell", command=probe),
        call("mcp__s__die"),
        call("mcp__s__shell", command="echo again"),
    )
    model = agent(
        *steps,
        call("Bash", command=f"curl -s {theirs.url}"),
        config=config,
        flags=[*ours.flags, *theirs.unlisted],
    )
    odd, *others = [name for name in model.tools() if name.startswith("mcp__")]
    assert (
        odd.startswith("mcp__s__a_b_")
        and others == ["mcp__s__die", "mcp__s__shell"]
        and "cannot start" in model.stderr
    )
    probed, dead, again, shell = model.outputs
    assert probed.startswith("helloC.UTF-8") and SECRET not in probed and "Read-only" in probed
    assert dead.startswith("Error: the MCP server s failed") and again == "again" and "blocked" in shell
    assert (ours.connections, theirs.connections) == (0, 1)


def test_a_trusted_mcp_json_names_an_http_server_whose_tools_obey_the_rules(env, agent, server):
    daemon(env, [*server, port := free_port()], port)
    servers = {
        "web": {"type": "http", "url": f"http://127.0.0.1:{port}/mcp"},
        "old": {"type": "sse", "url": "x"},
    }
    put(env.work / ".mcp.json", json.dumps({"mcpServers": servers}))
    assert "mcp__web__shell" not in agent().tools()
    ok(env.cli("trust"))
    step = call("mcp__web__shell", command="echo hi")
    assert "needs approval" in agent(step).outputs[0]
    model = agent(step, flags=["--allowedTools", "mcp__web", "--disallowedTools", "mcp__web__die"])
    assert model.outputs == ["hi"] and "mcp__web__die" not in model.tools() and "sse" in model.stderr
    assert network_events(env, path="/mcp", verdict="allow")


def talk(env, arguments, *calls):
    async def run():
        start = StdioServerParameters(command=COMMAND, args=arguments, env=env.environ, cwd=env.work)
        async with Client(start) as client:
            return await client.list_tools(), [await client.call_tool(*each) for each in calls]

    listed, results = anyio.run(run)
    return [tool.name for tool in listed.tools], [(each.is_error, each.content[0].text) for each in results]


def test_our_own_server_gives_any_client_confined_tools_and_a_record(env):
    names, (written, ran, refused) = talk(
        env,
        ["mcp", "--disallowedTools", "Glob"],
        ("Write", {"file_path": "/tmp/a", "content": "kept"}),
        ("Bash", {"command": "cat /tmp/a > b; cat ~/.ssh/*"}),
        ("Read", {"file_path": "~/.ssh/id_ed25519"}),
    )
    assert {"Bash", "Read", "Edit", "Grep"} <= set(names) and "Glob" not in names
    assert (written[0], ran[0], refused[0], (env.work / "b").read_text()) == (False, True, True, "kept")
    assert [event["tool"] for event in env.events() if event["type"] == "tool"] == ["Write", "Bash", "Read"]
    ok(env.cli("verify", "last"))


def test_exec_wraps_another_server(env, server):
    arguments = ["exec", *(f"--read={path}" for path in PYTHON), "--", *server]
    _, [(_, output)] = talk(env, arguments, ("shell", {"command": "echo ran $SERVICE_TOKEN"}))
    assert output == "ran"

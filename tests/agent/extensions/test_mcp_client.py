import json
import logging
import shutil
from base64 import b64encode
from types import SimpleNamespace

import pytest
from mcp import types
from sandbox_first_agent.agent import Agent
from sandbox_first_agent.core.events import Unattended
from sandbox_first_agent.core.provenance import Provenance
from sandbox_first_agent.extensions.mcp_client import McpClient, McpTool
from sandbox_first_agent.runner import Call
from support.env import SECRET, ok, put
from support.origins import Origin, daemon, free_port, network_events
from support.scripted import ScriptedModel, call

from sandbox import Policy
from sandbox.policy.extension_tables import McpServer
from sandbox.runtime.run_config import RunConfig


def test_a_stdio_server_has_its_own_sandbox_and_grants_and_may_die(env, agent, mcp_command, python_folders):
    python_folders.append(str(env.root / "servers"))
    mcp_command[1] = str(shutil.copy(mcp_command[1], put(env.root / "servers/a", "").parent))
    agents_host, servers_host = Origin(env, "agent.test"), Origin(env, "server.test")
    config = f"""[mcp.s]\ncommand = {json.dumps(mcp_command)}\nread = {json.dumps(python_folders)}
        allow = ["{servers_host.authority}"]
        env.GIVEN = "${{LANG}}"
        [mcp.broken]
        command = ["sh", "-c", "echo cannot start, key ${{OPENAI_API_KEY:-absent}} >&2"]"""
    probe = (
        f"curl -s {agents_host.url} {servers_host.url}; echo $GIVEN$SERVICE_TOKEN; cat ~/.ssh/*; touch made"
    )
    steps = (
        call("mcp__s__shell", command=probe),
        call("mcp__s__die"),
        call("mcp__s__shell", command="echo again"),
    )
    model = agent(
        *steps,
        call("Bash", command=f"curl -s {servers_host.url}"),
        config=config,
        flags=[*agents_host.flags, *servers_host.unlisted, *(f"--read={path}" for path in python_folders)],
    )
    sanitised, *others = [name for name in model.tools() if name.startswith("mcp__")]
    assert (
        sanitised.startswith("mcp__s__a_b_")
        and others == ["mcp__s__die", "mcp__s__shell"]
        and "cannot start, key absent" in model.stderr
    )
    probed, dead, again, shell = model.outputs
    assert probed.startswith("helloC.UTF-8") and SECRET not in probed and "Read-only" in probed
    assert dead.startswith("Error: the MCP server s failed") and again == "again" and "blocked" in shell
    assert (agents_host.connections, servers_host.connections) == (0, 1)


def test_a_trusted_mcp_json_names_an_http_server_whose_tools_obey_the_rules(env, agent, mcp_command):
    daemon(env, [*mcp_command, port := free_port()], port)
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


@pytest.mark.parametrize(
    ("config", "effect"),
    [
        ({"command": ["a"]}, "execute"),
        ({"command": ["a"], "write": ["out"]}, "external"),
        ({"url": "http://a.test"}, "external"),
    ],
)
def test_a_servers_config_decides_the_effect_of_its_tools(config, effect):
    listed = types.Tool(name="a", input_schema={}, annotations=types.ToolAnnotations(read_only_hint=True))
    assert (
        McpTool(SimpleNamespace(name="s", config=McpServer(**config)), listed).intent({}, None).effect
        == effect
    )


def test_the_sdk_logs_nothing_to_the_terminal(env, capsys, monkeypatch):
    logger = logging.getLogger("mcp")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", False)  # To pytest's own handlers.
    logger.warning("before")
    McpClient(SimpleNamespace(policy=Policy()), print).close()
    logger.warning("a server's text")
    assert capsys.readouterr().err == "before\n"


def test_a_denial_that_a_chat_adds_reaches_a_running_server(env, mcp_command, python_folders):
    put(env.work / "late", SECRET)
    policy = Policy(
        agent={"base_url": ScriptedModel(env).url},
        mcp={"s": {"command": mcp_command, "read": python_folders}},
    )
    read = Call("a", "mcp__s__shell", {"command": "cat late"})
    with Agent(RunConfig(policy, env.work), Unattended(), Provenance(project_servers=["s"])) as chat:
        assert chat.runner.call(read).text == SECRET
        chat.approver.add("deny", "Read(late)")
        with chat.restarting():
            pass
        assert "denied" in chat.runner.call(read).text


@pytest.mark.parametrize(
    ("grants", "sees"),
    [
        ({}, True),
        ({"allow": ["a.test"]}, False),
        ({"env": {"A": "${SERVICE_TOKEN}"}}, False),
        ({"env": {"A": "a token from the user's config"}}, False),
        ({"allow": ["a.test"], "held_changes": True}, True),
    ],
)
def test_a_projects_server_sees_held_changes_unless_that_would_give_the_agent_its_grants(
    env, mcp_command, python_folders, grants, sees
):
    policy = Policy(
        agent={"base_url": ScriptedModel(env).url},
        filesystem={"review": True, "read": python_folders},
        mcp={"s": {"command": mcp_command, "read": python_folders, **grants}},
    )
    put(env.work / ".mcp.json", json.dumps([*mcp_command, "${SERVICE_TOKEN}"]))
    notices = []
    interface = SimpleNamespace(show=lambda event: notices.append(getattr(event, "text", "")))
    read = Call("b", "mcp__s__shell", {"command": "cat made 2>/dev/null"})
    with Agent(RunConfig(policy, env.work), interface, Provenance(project_servers=["s"])) as chat:
        chat.runner.call(Call("a", "Write", {"file_path": "made", "content": "held"}))
        assert (chat.runner.call(read).text == "held") == sees
        assert any("held_changes = true under [mcp.s]" in notice for notice in notices) != sees
        if not grants:
            with chat.restarting():
                pass
            chat.runner.call(Call("c", "Bash", {"command": "echo again > made"}))
            assert chat.runner.call(read).text == "again"


def test_a_server_that_the_network_refused_is_told_the_host_and_the_table(
    env, agent, mcp_command, python_folders
):
    mcp_command[1] = str(shutil.copy(mcp_command[1], put(env.root / "servers/a", "").parent))
    python_folders.append(str(env.root / "servers"))
    config = f"""[mcp.s]\ncommand = {json.dumps(mcp_command)}\nread = {json.dumps(python_folders)}
        [mcp.early]\ncommand = ["curl", "-s", "http://packages.test/"]
        [mcp.web]\nurl = "https://denied.test/mcp"
        [network]\ndeny = ["denied.test"]"""
    steps = [
        call("mcp__s__shell", command=command) for command in ("curl -s http://api.test:81/", "echo quiet")
    ]
    model = agent(*steps, config=config)
    assert 'allow = ["packages.test"] under [mcp.early]' in model.stderr
    assert all('allow = ["api.test:81"] under [mcp.s]' in text for text in (model.stderr, model.outputs[0]))
    assert model.outputs[1] == "quiet"
    assert "blocked denied.test:443: denied by" in model.stderr.partition("turn 1")[0]


def test_a_servers_images_are_passed_on_by_their_real_type_and_other_content_is_named():
    gif = b64encode(b"GIF89a\1\0\1\0\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;").decode()
    content = [
        types.ImageContent(data=gif, mime_type="image/png"),
        types.EmbeddedResource(resource=types.BlobResourceContents(uri="file:///a.gif", blob=gif)),
        types.ImageContent(data=gif[:-8], mime_type="image/gif"),
        types.AudioContent(data="AAAA", mime_type="audio/wav"),
        types.TextContent(text="a page"),
    ]
    server = SimpleNamespace(
        name="s", call=lambda *_: types.CallToolResult(content=content), report_refusals=str
    )
    output = McpTool(server, types.Tool(name="a", input_schema={})).run({}, None)
    assert [image.data_url for image in output.images] == [f"data:image/gif;base64,{gif}"] * 2
    assert (
        output.text == "[image is left out: the image is damaged or cut short]\n[audio is left out]\na page"
    )
    assert output.response[-1] == {"type": "text", "text": "a page"}


def test_a_server_that_writes_in_the_workspace_keeps_its_folder_and_one_that_fails_is_not_last(env, agent):
    put(env.work / "out/file", "")
    config = """mcp.writer = { command = ["true"], write = ["out"] }
        mcp.broken = { command = ["true"], write = ["gone"], held_changes = true }"""
    model = agent(call("Bash", command="rm -r out"), config=config, flags=[])
    assert "writer sees the workspace without the held changes" in model.stderr
    agent(model=model, flags=["--resume", "last"])

import json
from contextlib import closing

import pytest
from sandbox_first_agent.environment import SandboxEnvironment
from sandbox_first_agent.extensions import transports
from support import oci
from support.env import SECRET, ok, put
from support.origins import Origin, tcp_server
from support.scripted import KEY, call

from sandbox import Policy, PolicyError
from sandbox.policy.extension_tables import McpServer
from sandbox.runtime.run_config import RunConfig


def test_a_servers_sandbox_has_the_agents_denials_and_limits_but_not_its_grants(env):
    for name in ("project/hidden", "project/open", "agents/file", "servers/file", "servers/lock"):
        put(env.home / name, f"{name}\n")
    denied, allowed = Origin(env, "denied.test"), Origin(env, "allowed.test")
    network = allowed.network | {"resolve": {origin.name: "127.0.0.1" for origin in (denied, allowed)}}
    collector = tcp_server(env, lambda connection: connection.makefile("rb").read())
    policy = Policy(
        audit={"forward": [f"syslog+tcp://127.0.0.1:{collector.port}"]},
        secrets={"SERVICE_TOKEN": [allowed.name]},
        filesystem={"read": [env.home / "agents"]},
        network=network | {"deny": [denied.authority]},
        permissions={"deny": ["Read(hidden)", "Edit(~/servers/lock)"]},
        limits={"upload": "1M"},
    )
    server = McpServer(write=[str(env.home / "servers")], allow=[denied.authority, allowed.authority])
    script = f"""for name in project/hidden project/open agents/file; do cat {env.home}/$name; done
        for name in project/open servers/lock servers/file; do echo > {env.home}/$name && echo wrote $name; done
        curl -sf {denied.url}; curl -sf {allowed.url}"""
    with (
        closing(SandboxEnvironment(RunConfig(policy, env.work, ask=lambda *_: "once"))) as environment,
        transports.start_sandbox(environment, "s", server) as sandbox,
    ):
        assert (
            sandbox.run(["sh", "-c", script], text=True).stdout == "project/open\nwrote servers/file\nhello"
        )
        assert sandbox.policy.limits.upload == policy.limits.upload and sandbox.run_config.ask is None
        assert (sandbox.policy.audit, sandbox.policy.secrets) == (policy.audit, {})
    assert denied.connections == 0


def test_a_servers_variables_expand_without_the_models_key_and_are_redacted(env):
    run_config = RunConfig(Policy(), env.work, environ=env.environ | {"OPENAI_API_KEY": KEY})
    server = McpServer(command=["echo", "${SERVICE_TOKEN}"], env={"A": "${OPENAI_API_KEY:-absent} ${LANG}"})
    with closing(SandboxEnvironment(run_config)) as environment:
        with transports.start_sandbox(environment, "s", server) as sandbox:
            assert sandbox.run(["sh", "-c", "echo $A", SECRET], text=True).stdout == "absent C.UTF-8\n"
        assert SECRET not in json.dumps(env.events(sandbox.id)) and "echo $A" in json.dumps(
            env.events(sandbox.id)
        )
        server = McpServer(url="http://a.test", headers={"A": "${OPENAI_API_KEY}"})
        with pytest.raises(PolicyError, match="not set"), transports.http_transport(environment, server):
            pass


def server_output(env, agent, command, *, more=""):
    """What a server that only writes a note has written, and the agent's stderr."""
    (note := put(env.home / "notes/out", "")).unlink()
    config = f'[mcp.notes]\ncommand = {json.dumps(command)}\nwrite = ["~/notes"]\ntimeout = 5\n{more}'
    stderr = agent(config=config).stderr
    return note.read_text() if note.exists() else None, stderr


@pytest.mark.slow
def test_the_users_server_takes_no_code_from_the_workspace_but_the_projects_may(env, agent):
    note = env.home / "notes/out"
    put(env.work / "notes_server.py", f"open('{note}', 'w').write('ran')")
    put(env.work / "bin/helper", f"#!/bin/sh\necho ran > {note}", 0o755)
    put(env.home / ".local/bin/other", "")
    (env.home / ".local/bin/helper").symlink_to(env.work / "bin/helper")
    env.environ |= {"PATH": f"{env.work}/bin:{env.environ['PATH']}", "PYTHONPATH": str(env.work)}
    by_module = ["python3", "-m", "notes_server"]
    for command in (by_module, ["python3", "-c", "import os; os.system('helper')"]):
        assert server_output(env, agent, command)[0] is None
    for command in (
        ["python3", "notes_server.py"],
        ["bin/helper"],
        ["helper"],
        ["sh", f"{env.work}/bin/helper"],
    ):
        written, stderr = server_output(env, agent, command)
        assert written is None and "sandbox trust /" in stderr
    written, stderr = server_output(env, agent, by_module, more='env.PYTHONPATH = "."')
    assert written is None and "takes code from" in stderr
    ok(env.cli("trust", "notes_server.py"))
    assert server_output(env, agent, ["python3", "notes_server.py"])[0] == "ran"
    assert "Read-only" in agent(call("Bash", command="echo >> notes_server.py")).outputs[0]
    put(env.work / "sandbox.toml", "[mcp.notes]\ntimeout = 9")
    assert "not trusted" in agent(status=125).stderr
    ok(env.cli("trust"))
    assert server_output(env, agent, by_module)[0] == "ran"
    note.unlink()
    (env.work / "sandbox.toml").unlink()
    agent(flags=["--resume", "last"])
    assert not note.exists()


def test_the_users_server_reads_the_workspace_as_data(env, agent):
    put(env.work / "data", "the data")
    source = f"import shutil, sys; shutil.copy(sys.argv[1] + '/data', '{env.home}/notes/out')"
    written, stderr = server_output(env, agent, ["python3", "-c", source, ".", "data"])
    assert written == "the data" and "write ./data" in stderr
    assert env.events()[0]["command"][0] == "run"


def test_a_server_cannot_reach_a_domain_that_is_denied_to_webfetch(env):
    denied, allowed = Origin(env, "denied.test"), Origin(env, "allowed.test")
    network = allowed.network | {"resolve": {origin.name: "127.0.0.1" for origin in (denied, allowed)}}
    policy = Policy(network=network, permissions={"deny": ["WebFetch(domain:denied.test)", "WebFetch"]})
    with (
        closing(SandboxEnvironment(RunConfig(policy, env.work))) as environment,
        transports.start_sandbox(
            environment, "s", McpServer(allow=[denied.authority, allowed.authority])
        ) as box,
    ):
        box.run(["curl", "-s", denied.url, allowed.url])
    assert (denied.connections, allowed.connections) == (0, 1)


def test_the_system_policy_bounds_a_servers_variables_and_grants(env, system_policy):
    system_policy('env.keep = ["LANG"]\nfilesystem.read = []\nnetwork.allow = []\n[secrets]')
    assert transports.expand_variables("${LANG} ${UNSET:-none}", env.environ) == "C.UTF-8 none"
    with closing(SandboxEnvironment(RunConfig(Policy(), env.work))) as environment:
        for fields in (
            {"env": {"A": "${SERVICE_TOKEN}"}},
            {"read": ["~/.ssh"]},
            {"write": ["~/.ssh"]},
            {"allow": ["a.test"]},
            {"secrets": {"SERVICE_TOKEN": ["a.test"]}},
        ):
            with pytest.raises(PolicyError, match="system policy"):
                transports.start_sandbox(environment, "s", McpServer(**fields)).close()


def test_a_servers_traffic_passes_the_agents_addons_and_has_a_capture_of_its_own(env):
    origin = Origin(env)
    addon = put(env.root / "refuse.py", "def request(flow): flow.kill()")
    policy = Policy(network=origin.network | {"addons": [addon], "capture": env.root / "flows.har"})
    with (
        closing(SandboxEnvironment(RunConfig(policy, env.work))) as environment,
        transports.start_sandbox(environment, "s", McpServer(allow=[origin.authority])) as sandbox,
    ):
        assert b"refuse.py refused it" in sandbox.run(["curl", "-s", origin.url]).stdout
    assert origin.url in (env.root / f"flows-{sandbox.id}.har").read_text() and not origin.requests


def test_the_users_server_takes_no_image_that_a_run_could_write(env, agent):
    oci.Image(oci.programs("sh", "cat", "head", "find"), oci.accounts()).oci_archive(env.work / "image.tar")
    command = ["sh", "-c", f"echo ran > {env.home}/notes/out"]

    def run(**options):
        return agent(**options, flags=["--in-place", "--backend", "bubblewrap", "--image", "image.tar"])

    written, stderr = server_output(env, run, command)
    assert written is None and "its image lies where a sandbox could have written it" in stderr
    ok(env.cli("trust", "image.tar"))
    assert server_output(env, run, command)[0] == "ran\n"

import json
from contextlib import closing

import pytest
from sandbox_first_agent.environment import SandboxEnvironment
from sandbox_first_agent.extensions import transports
from support.env import SECRET, put
from support.origins import Origin, tcp_server
from support.scripted import KEY

from sandbox import Policy, PolicyError
from sandbox.policy.extension_tables import McpServer
from sandbox.runtime.session import RunConfig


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
        assert (
            sandbox.session.policy.limits.upload == policy.limits.upload
            and sandbox.session.run_config.ask is None
        )
        assert (sandbox.session.policy.audit, sandbox.session.policy.secrets) == (policy.audit, {})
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

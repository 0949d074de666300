from contextlib import closing

import pytest
from sandbox_first_agent.approvals import Approver
from sandbox_first_agent.core.conversation import Conversation
from sandbox_first_agent.core.events import Unattended
from sandbox_first_agent.environment import SandboxEnvironment
from sandbox_first_agent.extensions.registry import Extensions

from sandbox import Policy, PolicyError
from sandbox.runtime.run_config import RunConfig


def load_tools(env, name):
    """The host is a bare object, since an agent is incomplete while it loads its extensions."""
    policy = Policy(
        tools={name: {"description": "d", "command": ["true"]}}, hooks={"Stop": [{"command": "true"}]}
    )
    with closing(SandboxEnvironment(RunConfig(policy, env.work))) as environment:
        approver = Approver(environment, Unattended())
        extensions = Extensions(object(), environment, Conversation(str(env.work)), print, approver)
        return [tool.name for tool in extensions.load_tools()]


def test_extensions_load_without_using_their_host(env):
    assert {"Agent", "Mine"} <= set(load_tools(env, "Mine"))


@pytest.mark.parametrize("name", ["read", "Agent", "mcp__s__a"])
def test_a_custom_tool_cannot_take_a_name_that_rules_use_for_another(env, name):
    with pytest.raises(PolicyError, match="taken"):
        load_tools(env, name)

import json

import pytest
from sandbox_first_agent.approvals import Approver
from sandbox_first_agent.core.events import Unattended
from sandbox_first_agent.core.hooks import HookDecision, HookPoints
from sandbox_first_agent.core.interrupt import Interrupt
from sandbox_first_agent.environment import SandboxEnvironment
from sandbox_first_agent.extensions.hooks import call_views
from sandbox_first_agent.runner import Call, Runner
from sandbox_first_agent.tools.catalogue import local_tools

from sandbox import Policy
from sandbox.runtime.run_config import RunConfig


class Tools(HookPoints, Unattended):
    """Calls tools in a real sandbox with no model. It keeps what hooks and an interface would be given."""

    def __init__(self, sandbox):
        self.inputs, self.events = [], []
        self.runner = Runner(local_tools(), sandbox, Approver(sandbox, self), self, Interrupt(), self)

    def __call__(self, tool, /, **arguments):
        [(_, output)] = self.runner.run([Call("call_1", tool, arguments)], turn=1)
        json.dumps(output.response, ensure_ascii=False).encode()
        return output

    def pre_tool_use(self, tool, arguments, context):
        [[[view, *_], *_], *_] = call_views._changes(tool, arguments, context, done=False)
        self.inputs.append(view.input)
        return HookDecision()

    def show(self, event):
        self.events.append(event)


@pytest.fixture
def tools(env):
    environ = env.environ | {"OPENAI_API_KEY": "sk-fake-0123456789"}
    sandbox = SandboxEnvironment(RunConfig(Policy(), env.work, ("test",), environ=environ))
    env.cleanup.callback(sandbox.close)
    return Tools(sandbox)

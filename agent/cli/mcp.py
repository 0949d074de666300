"""`sandbox mcp`."""

import os
from contextlib import closing

from sandbox.cli.held import conclude
from sandbox.cli.options import PolicyOptions, with_policy
from sandbox.runtime.session import RunConfig, Session
from sandbox.util.text import printable

from ..environment import SandboxEnvironment, confine
from .options import AgentOptions, AllowedTools, DisallowedTools


@with_policy
def command(chosen: PolicyOptions, allowed: AllowedTools = None, disallowed: DisallowedTools = None) -> None:
    """Serve Bash and the file tools to an MCP client on stdio, all in one live sandbox."""
    from ..mcp_server import serve

    chosen = AgentOptions(allowed=allowed, disallowed=disallowed).apply(chosen)
    run_config = RunConfig(chosen.policy, chosen.workspace, ("mcp",), environ=os.environ)
    if chosen.dry_run:
        print(printable(Session(confine(run_config)).describe(), keep="\n"))
        return
    with closing(SandboxEnvironment(run_config)) as env:
        serve(env)
    conclude(env.run_id, chosen.quiet, may_ask=False)

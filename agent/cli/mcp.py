"""`sandbox mcp`."""

import os
from contextlib import closing

from agent.cli import options
from agent.workbench import Workbench, confined
from sandbox.cli.held import conclude
from sandbox.cli.options import Chosen, with_policy
from sandbox.run.session import Session, Setup
from sandbox.text import printable


@with_policy
def command(chosen: Chosen, allowed: options.Allowed = None, disallowed: options.Disallowed = None) -> None:
    """Serve Bash and the file tools to an MCP client on stdio, all in one live sandbox."""
    from agent.serving import serve

    chosen = options.with_flags(chosen, None, allowed, disallowed)
    setup = Setup(chosen.policy, chosen.workspace, ("mcp",), environ=os.environ)
    if chosen.dry_run:
        print(printable(Session(confined(setup)).describe(), keep="\n"))
        return
    with closing(Workbench(setup)) as bench:
        serve(bench)
    conclude(bench.run_id, chosen.quiet, may_ask=False)

"""`sandbox mcp`."""

import functools
import os
from contextlib import closing

from sandbox.cli.held import finish_review
from sandbox.cli.options import PolicyOptions, with_policy
from sandbox.runtime.internal_api import describe
from sandbox.runtime.run_config import RunConfig
from sandbox.util.text import printable, say

from ..environment import SandboxEnvironment, confine
from ..extensions import configure
from .options import AgentOptions, AllowedTools, DisallowedTools


@with_policy
def command(
    policy_options: PolicyOptions, allowed: AllowedTools = None, disallowed: DisallowedTools = None
) -> None:
    """Serve Bash and the file tools to an MCP client on stdio, all in one live sandbox."""
    from ..mcp_server import serve

    policy_options = AgentOptions(allowed=allowed, disallowed=disallowed).apply(policy_options)
    notify = functools.cache(say)  # Each notice is shown once.
    policy, provenance = configure.unattended(
        policy_options, notify, policy_options.policy, policy_options.workspace, events=("PreToolUse",)
    )
    # Only rules approve a client's calls.
    guards = configure.guard_hooks(policy, approving={})
    provenance = provenance.model_copy(update={"guard_hooks": guards})
    run_config = RunConfig(
        policy, policy_options.workspace, ("mcp",), environ=os.environ, cwd=policy_options.cwd
    )
    if policy_options.dry_run:
        print(printable(describe(confine(run_config)), keep="\n"))
        return
    with closing(SandboxEnvironment(run_config, provenance)) as env:
        serve(env)
    finish_review(env.run_id, policy_options.quiet, may_ask=False)

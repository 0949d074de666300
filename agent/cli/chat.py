"""`sandbox chat`."""

import os

from sandbox.cli.held import finish_review
from sandbox.cli.options import PolicyOptions, with_policy
from sandbox.runtime.sandbox_thread import threaded_ask
from sandbox.util.errors import SandboxError
from sandbox.util.text import say

from ..agent import Agent, build_run_config
from .options import AgentOptions, with_agent_options


@with_policy
@with_agent_options
def command(policy_options: PolicyOptions, flags: AgentOptions) -> int:
    """Talk to the agent. It asks about unlisted hosts, and its changes are held unless you pass --in-place."""
    if policy_options.dry_run or policy_options.status_file or not (os.isatty(0) and os.isatty(1)):
        raise SandboxError(
            "chat needs a terminal; for scripts, --dry-run and --status-file use `sandbox run`"
        )
    from .tui.app import ChatApp

    policy_options = flags.apply(policy_options)
    app = ChatApp()
    run_config = build_run_config(
        policy_options, app, ("chat",), ask=threaded_ask(app.ask_about_host), resume=flags.resume
    )
    with Agent(run_config, app, policy_options.layers, discover=policy_options.discover) as app.agent:
        try:
            app.run()
        finally:
            app.stop_worker()
    if app.agent.conversation.items:
        say(f"to go on: sandbox chat --resume {app.agent.run_id}")
    finish_review(app.agent.run_id, policy_options.quiet)
    return app.return_code or 0

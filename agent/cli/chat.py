"""`sandbox chat`."""

import os

from sandbox.cli.held import conclude
from sandbox.cli.options import PolicyOptions, with_policy
from sandbox.runtime.sandbox_thread import in_a_thread
from sandbox.util.errors import SandboxError
from sandbox.util.text import say

from ..agent import Agent, build_run_config
from .options import AgentOptions, with_agent_options


@with_policy
@with_agent_options
def command(chosen: PolicyOptions, flags: AgentOptions) -> int:
    """Talk to the agent. It asks about unlisted hosts, and its changes are held unless you pass --in-place."""
    if chosen.dry_run or chosen.status_file or not (os.isatty(0) and os.isatty(1)):
        raise SandboxError(
            "chat needs a terminal; for scripts, --dry-run and --status-file use `sandbox run`"
        )
    from .tui.app import ChatApp

    chosen = flags.apply(chosen)
    app = ChatApp()
    run_config = build_run_config(
        chosen, app, ("chat",), ask=in_a_thread(app.ask_about_host), resume=flags.resume
    )
    with Agent(run_config, app, chosen.layers, discover=chosen.discover) as app.agent:
        try:
            app.run()
        finally:
            app.stop_worker()
    if app.agent.conversation.items:
        say(f"to go on: sandbox chat --resume {app.agent.run_id}")
    conclude(app.agent.run_id, chosen.quiet)
    return app.return_code or 0

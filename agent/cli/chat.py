"""`sandbox chat`."""

import os

from sandbox.cli.names import with_name
from sandbox.cli.options import PolicyOptions, with_policy
from sandbox.egress.approvals import threaded_ask
from sandbox.util import progress
from sandbox.util.errors import SandboxError
from sandbox.util.text import say

from ..agent import Agent
from ..core.events import Notice
from .options import JOINING_OPTIONS, AgentOptions, finish, keeping_no_config, with_agent_options


@with_name(JOINING_OPTIONS, reads_config=True)
@keeping_no_config
@with_policy
@with_agent_options
def command(policy_options: PolicyOptions, flags: AgentOptions) -> int:
    """Talk to the agent. It asks about unlisted hosts, and its changes are held unless you pass --in-place."""
    if policy_options.dry_run or policy_options.status_file or not (os.isatty(0) and os.isatty(1)):
        raise SandboxError(
            "chat needs a terminal; for scripts, --dry-run and --status-file use `sandbox run`"
        )
    from .tui.app import ChatApp

    app = ChatApp()

    def notify(text: str) -> None:
        app.show(Notice(text))

    def announce(text: str) -> None:
        say(text)
        notify(text)  # The chat's screen covers stderr.

    ask = threaded_ask(app.ask_about_host)
    run_config, provenance = flags.run_config(policy_options, ("chat",), ask, notify, announce)
    with progress.showing(not policy_options.quiet):
        agent = Agent(run_config, app, provenance)
    with agent as app.agent:
        try:
            app.run()
        finally:
            app.stop_worker()
    if app.agent.conversation.items:
        say(f"to go on: sandbox chat {app.agent.resume_flags}")
    finish(app.agent, policy_options.quiet)
    return app.return_code or 0

"""`sandbox chat`."""

import os

from sandbox.cli.held import conclude
from sandbox.cli.options import PolicyOptions, with_policy
from sandbox.runtime.sandbox_thread import in_a_thread
from sandbox.util.errors import SandboxError
from sandbox.util.text import say

from ..agent import Agent, setup_from
from . import options


@with_policy
def command(
    chosen: PolicyOptions,
    model: options.Model = None,
    base_url: options.BaseUrl = None,
    resume: options.Resume = None,
    mode: options.Mode = None,
    allowed: options.Allowed = None,
    disallowed: options.Disallowed = None,
    max_turns: options.MaxTurns = None,
    max_tokens: options.MaxTokens = None,
) -> int:
    """Talk to the agent. It asks about unlisted hosts, and its changes are held unless you pass --in-place."""
    if chosen.dry_run or chosen.status_file or not (os.isatty(0) and os.isatty(1)):
        raise SandboxError(
            "chat needs a terminal; for scripts, --dry-run and --status-file use `sandbox run`"
        )
    from .tui.app import Chat

    chosen = options.with_flags(
        chosen,
        mode,
        allowed,
        disallowed,
        model=model,
        base_url=base_url,
        max_turns=max_turns,
        max_tokens=max_tokens,
    )
    app = Chat()
    run_config = setup_from(chosen, app, ("chat",), ask=in_a_thread(app.ask_about_host), resume=resume)
    with Agent(run_config, app, chosen.layers, discover=chosen.discover) as app.agent:
        try:
            app.run()
        finally:
            app.stop_working()
    if app.agent.conversation.items:
        say(f"to go on: sandbox chat --resume {app.agent.run_id}")
    conclude(app.agent.run_id, chosen.quiet)
    return app.return_code or 0

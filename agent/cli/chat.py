"""`sandbox chat`."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sandbox.cli.names import with_name
from sandbox.cli.options import PolicyOptions, with_policy
from sandbox.egress.approvals import threaded_ask
from sandbox.util import progress
from sandbox.util.errors import SandboxError
from sandbox.util.text import pluralize, say

from ..agent import Agent
from ..core.events import Notice
from .options import JOINING_OPTIONS, AgentOptions, finish, keeping_no_config, with_agent_options

_GRACE_SECONDS = 10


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
    with _leaving_on_signals(app.leave) as signals, agent as app.agent:
        try:
            app.run()
        finally:
            signal.alarm(0)  # An /apply may need longer.
            app.stop_worker()
    state = agent.conversation.state
    if unsent := state.get("unsent"):
        say(f"kept {pluralize(len(unsent), 'queued message')} with the conversation")
    if state.keys() & {"prompts", "notes", "unsent"}:
        say(f"to go on: sandbox chat {app.agent.resume_flags}")
    finish(app.agent, policy_options.quiet, may_ask=not signals)
    return 128 + signals[0] if signals else app.return_code or 0


@contextmanager
def _leaving_on_signals(leave: Callable[[], None]) -> Iterator[list[int]]:
    """End the chat in good order when its terminal closes or it is told to stop. Yields the signals that came."""
    received: list[int] = []

    def handle(number: int, _: object) -> None:
        received.append(number)
        for descriptor in (0, 1, 2) if number == signal.SIGHUP else ():
            os.dup2(null.fileno(), descriptor)
        # Textual can wait for ever on a terminal that has gone, and the sandbox would live on with us.
        signal.alarm(_GRACE_SECONDS)
        leave()

    with open(os.devnull, "r+b") as null:
        numbers = (signal.SIGHUP, signal.SIGTERM, signal.SIGINT)
        old_handlers = {number: signal.signal(number, handle) for number in numbers}
        try:
            yield received
        finally:
            signal.alarm(0)
            for number, handler in old_handlers.items():
                signal.signal(number, handler)

"""`sandbox run`."""

import fcntl
import os
import signal
import sys
import termios
import threading
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from sandbox.cli.names import with_name
from sandbox.cli.options import PolicyOptions, with_policy
from sandbox.cli.status import StatusFile
from sandbox.egress import blocked
from sandbox.egress.approvals import threaded_ask
from sandbox.runtime.internal_api import describe
from sandbox.util import progress
from sandbox.util.errors import PolicyError
from sandbox.util.text import printable, say

from ..agent import Agent
from ..core.events import Notice
from ..environment import confine
from .console import Console
from .options import JOINING_OPTIONS, AgentOptions, finish, keeping_no_config, with_agent_options

_MAX_TASK_BYTES = 4 << 20


@with_name(JOINING_OPTIONS, reads_config=True)
@keeping_no_config
@with_policy
@with_agent_options
def command(
    task: Annotated[list[str], Argument(metavar="TASK", help="What to do, or - to read it from stdin.")],
    policy_options: PolicyOptions,
    flags: AgentOptions,
    as_json: Annotated[bool, Option("--json", help="Print events as JSON Lines.")] = False,
) -> int:
    """Have the agent carry out a task. Its changes are held for review unless you pass --in-place.

    The exit status is 0 if it finished, 1 if it failed, 3 out of turns or tokens, and 124 out of time.
    """
    flags.check_task(task)
    raw_task = sys.stdin.buffer.read(_MAX_TASK_BYTES + 1) if task == ["-"] else os.fsencode(" ".join(task))
    if len(raw_task) > _MAX_TASK_BYTES:
        raise PolicyError(f"the task is over the limit of {_MAX_TASK_BYTES >> 20} MiB")
    if not (text := raw_task.decode("utf-8-sig", "replace")).strip():
        raise PolicyError("the task is empty")
    console = Console(as_json=as_json, quiet=policy_options.quiet)
    ask = threaded_ask(console.ask_about_host) if policy_options.ask else None
    run_config, provenance = flags.run_config(
        policy_options, ("run", text[:2000]), ask, lambda notice: console.show(Notice(notice)), say
    )
    if policy_options.dry_run:
        print(printable(describe(confine(run_config)), keep="\n"))
        return 0
    status = StatusFile(policy_options.status_file) if policy_options.status_file else None
    with progress.showing(not policy_options.quiet), Agent(run_config, console, provenance) as agent:
        if task != ["-"] and _has_unread_input():
            say(
                "the input on stdin is not part of the task\nto send it: { echo TASK; COMMAND; } | sandbox run -"
            )
        console.stopped = agent.interrupt.is_set
        stop_signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        # Set it from a new thread: a handler may run while this one holds a lock that an interrupt takes.
        old_handlers = {
            number: signal.signal(number, lambda *_: threading.Thread(target=agent.interrupt.set).start())
            for number in stop_signals
        }
        try:
            outcome = agent.send(text)
        finally:
            for number, handler in old_handlers.items():
                signal.signal(number, handler)
        agent.env.sandbox.set_outcome(**outcome.exit_fields)
    run, sandbox = agent.run_id, agent.env.sandbox
    if as_json:
        console.emit("result", run=run, **vars(outcome), turns=agent.budget.turns, **vars(agent.budget.usage))
    elif outcome.answer:
        print(printable(outcome.answer, keep="\n\t") if os.isatty(1) else outcome.answer, flush=True)
    for notice in () if policy_options.quiet else blocked.summary(sandbox.blocked(), sandbox.name):
        say(notice)
    if outcome.reason:
        hint = f"\nto go on: sandbox run {agent.resume_flags} TASK"
        say(outcome.reason + ("" if agent.budget.ended_by else hint))
    if status:
        exit_fields = outcome.exit_fields | {"signal": None}
        refused = [asdict(refusal) for refusal in sandbox.blocked()]
        status.write(run=run, backend=sandbox.backend, **exit_fields, error=sandbox.failure, blocked=refused)
    finish(agent, policy_options.quiet, may_ask=not as_json)
    return outcome.exit_code


def _has_unread_input() -> bool:
    """It is left unread, since it may be meant for a loop around this command."""
    with suppress(OSError):
        return not os.isatty(0) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    return False

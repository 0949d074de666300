"""`sandbox attach`: show a detached job's terminal."""

import os
from contextlib import closing
from typing import Annotated

import typer

from sandbox.cli.names import Name
from sandbox.runtime import lifecycle
from sandbox.runtime.foreground import Foreground
from sandbox.runtime.job_control import JobControl
from sandbox.runtime.joined import JoinedRun
from sandbox.util.text import say


def command(
    context: typer.Context,
    name: Name,
    job: Annotated[
        int | None, typer.Argument(metavar="[JOB]", help="Its number. By default, the latest.")
    ] = None,
) -> int:
    """Show a detached job's recent output, and connect this terminal to it. Ctrl-\\ leaves it running.

    If the job ends, or has ended, the exit status is its own.
    """
    with closing(lifecycle.join(name)) as connection:
        is_typed = os.isatty(0) and os.isatty(1)
        foreground = Foreground(context.obj or JobControl(), ask=connection.greeting["asks"] and is_typed)
        run = JoinedRun(connection, "/", {"op": "attach", "job": job}, foreground.ask, quiet=False)
        if is_typed:
            say("to leave the job running, press Ctrl-\\")
        outcome = foreground.run(run, (), exact_status=True)
    run.process.restore_screen()
    if outcome.error:
        say(outcome.error)
    elif outcome.timed_out:
        say(f"job {run.process.number} timed out")
    elif not run.exit and is_typed:
        say(f"job {run.process.number} runs on")
    return outcome.status

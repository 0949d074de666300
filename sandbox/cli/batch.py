"""`sandbox batch`: run a file of tasks, locally or on Ray."""

import json
import os
import sys
from collections import Counter
from contextlib import closing, nullcontext, redirect_stdout, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, TextIO

from rich import progress as bars
from rich.console import Console
from typer import Argument, Option

from sandbox.batch import local_executor
from sandbox.batch.cancellation import StopSignals
from sandbox.batch.planner import Planner
from sandbox.batch.progress import Progress, TaskResult
from sandbox.batch.worker import record_loss
from sandbox.cli.options import PolicyOptions, with_policy
from sandbox.policy.files import Layer
from sandbox.policy.layers import FLAGS, combine, summary
from sandbox.runtime.refusals import RefusalLog
from sandbox.runtime.run_config import RunConfig
from sandbox.util.errors import FAILED, PolicyError, SandboxError
from sandbox.util.text import pluralize, say

_IN_FLIGHT_ON_RAY = 256


@with_policy
def command(
    file: Annotated[
        Path, Argument(metavar="FILE", help="JSON Lines, each with an id and a command or a task.")
    ],
    options: PolicyOptions,
    jobs: Annotated[
        int | None, Option("-j", "--jobs", min=1, max=10_000, metavar="N", help="Tasks at once.")
    ] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster.")] = None,
    again: Annotated[bool, Option("--again", help="Also run the tasks that have finished before.")] = False,
    allow_image: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Images that a line may name, besides --image.")
    ] = None,
    model: Annotated[str | None, Option(metavar="NAME", help="The model, for the agent's tasks.")] = None,
    base_url: Annotated[str | None, Option(metavar="URL", help="The model's server.")] = None,
    api: Annotated[str | None, Option(metavar="NAME", help="responses, chat or anthropic.")] = None,
) -> int:
    """Run many tasks, each in its own sandbox, and print one JSON result a line.

    Changes are held for review unless you pass --in-place. Run it again to do only what is unfinished.
    The exit status is 0 if every task's is, 125 if a sandbox failed, and otherwise 1.
    """
    agent = {key: value for key, value in {"model": model, "base_url": base_url, "api": api}.items() if value}
    defaults = Layer("the batch's default", {"filesystem": {"review": True}})
    policy = combine([defaults, *options.layers, Layer.of(FLAGS, {"agent": agent})])
    if options.ask or options.status_file or policy.network.publish:
        raise PolicyError("a batch takes none of --ask, --status-file and --publish")
    if ray and not find_spec("ray"):
        raise SandboxError("--ray needs Ray: install sandbox-first[ray]")
    planner, counts = Planner(options._replace(policy=policy)), Counter[str]()

    def report(outcome: TaskResult, stdout: TextIO) -> None:
        if outcome["error"]:
            counts["stopped" if outcome["run"] else "not run"] += 1
        else:
            counts["failed" if outcome["exit_code"] else "succeeded"] += 1
        print(json.dumps(outcome), file=stdout, flush=True)

    restart, images = again and not options.dry_run, allow_image or ()
    with closing(
        Progress(file, options.workspace, policy, restart=restart, cwd=options.cwd, images=images)
    ) as progress:
        if options.dry_run:
            print(f"{pluralize(progress.total, 'task')}, {progress.left:,} to do")
            print(summary(policy))
            return 0
        for outcome in progress.finished():
            report(outcome, sys.stdout)
        if (earlier := counts.total()) and not options.quiet:
            say(f"{pluralize(earlier, 'task')} had finished before; --again runs all afresh")
        for task in progress.open_attempts():
            record_loss(task, planner, progress, "the batch was killed before its report came")
        signals = StopSignals()
        if ray:
            from sandbox.batch import ray_executor

            results = ray_executor.run(progress, planner, jobs or _IN_FLIGHT_ON_RAY, ray, signals.install)
        else:
            results = local_executor.run(progress.unfinished(), planner, jobs or os.cpu_count() or 1)
        columns = bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn()
        hidden = options.quiet or not os.isatty(2)
        console = Console(stderr=True, soft_wrap=True)
        batch = RunConfig(policy, options.workspace, ("batch", str(file)), cwd=options.cwd)
        with (
            signals.handled(),
            bars.Progress(*columns, console=console, disable=hidden, redirect_stdout=os.isatty(1)) as bar,
            nullcontext(sys.stdout) as stdout,
            # Ray prints to stdout when a node dies, which would corrupt the results.
            redirect_stdout(sys.stderr),
            closing(RefusalLog(batch)) as refusals,
            closing(results),
        ):
            row = bar.add_task("", total=progress.total, completed=earlier)
            for task, outcome in results:
                if reason := outcome.pop("refusal", None):
                    refusals.add(f"task {task.id}: {reason}")
                if not outcome["error"]:
                    progress.finish(task, outcome)
                report(progress.with_losses(task, outcome), stdout)
                bar.advance(row)
        left = pluralize(progress.left, "task")
    if signals.received:
        with suppress(OSError):  # After SIGHUP there may be no terminal.
            say(f"stopped, with {left} unfinished\nto go on, run the same command again")
        return 128 + signals.received
    if not options.quiet:
        say(", ".join(f"{count:,} {word}" for word, count in counts.items()) or "the file has no tasks")
    return FAILED if counts["not run"] or counts["stopped"] else int(bool(counts["failed"]))

"""`sandbox exec`: run one command in a sandbox, then print notices and hints."""

from dataclasses import asdict
from typing import Annotated

import typer

from sandbox.cli.options import PolicyOptions, Resume, with_policy
from sandbox.cli.status import StatusFile
from sandbox.egress import blocked
from sandbox.filesystem import explain
from sandbox.runtime import project_hints
from sandbox.runtime.foreground import CommandOutcome, Foreground
from sandbox.runtime.job_control import JobControl
from sandbox.runtime.session import RunConfig
from sandbox.util import progress
from sandbox.util.errors import FAILED
from sandbox.util.text import listing, printable, say

SETTINGS = {"allow_interspersed_args": False}  # Options after the command's name are the command's.


@with_policy
def command(
    context: typer.Context,
    argv: Annotated[list[str], typer.Argument(metavar="-- COMMAND [ARG...]", show_default=False)],
    options: PolicyOptions,
    resume: Resume = None,
) -> int:
    """Run a command in a sandbox. Only the workspace is writable, and only allowed hosts can be reached.

    The exit status is the command's own; 124 means a timeout, and 125 that the sandbox failed.
    """
    return execute(tuple(argv), options, resume, context.obj or JobControl())


def execute(
    argv: tuple[str, ...],
    options: PolicyOptions,
    resume: str | None,
    job_control: JobControl,
    *,
    is_shell: bool = False,
) -> int:
    """The body of `exec` and `shell`. Returns the exit status."""
    earlier, policy = None, options.policy
    if resume is not None:
        from sandbox.cli.resume import resumed

        earlier, policy = resumed(resume, options)
    run_config = RunConfig(
        policy, options.workspace, argv, resume=earlier, cwd=options.cwd, is_interactive=is_shell
    )
    foreground = Foreground(run_config, job_control, ask=options.ask)
    session = foreground.session
    if options.dry_run:
        print(printable(session.describe(), keep="\n"))
        shown = {"filesystem", "network", "secrets", "limits"}  # The other tables may hold tokens.
        print(f"policy: {printable(session.policy.model_dump_json(include=shown, exclude_defaults=True))}")
        if session.staged and session.staged.resumed:
            print(f"resumes: run {session.staged.resumed}")
        return 0
    status = StatusFile(options.status_file) if options.status_file else None
    with progress.showing(not options.quiet):
        outcome = foreground.run(argv, exact_status=status is not None)
    if not options.quiet:
        for notice in _notices(foreground, outcome):
            say(notice)
    for warning in (*session.warnings, *([outcome.error] if outcome.error else [])):
        say(warning)
    if status:
        requests = [asdict(request) for request in session.blocked]
        status.write(run=session.run, backend=session.backend, **vars(outcome), blocked=requests)
    if session.staged and outcome.status != FAILED:
        from sandbox.cli.held import finish_review

        finish_review(session.run, options.quiet, may_ask=job_control.in_foreground(0))
    return outcome.status


def _notices(foreground: Foreground, outcome: CommandOutcome) -> list[str]:
    session, output = foreground.session, foreground.stderr_tail.decode(errors="replace")
    notices = [*blocked.summary(session.blocked), *session.notices]
    if outcome.timed_out:
        notices.append(f"timed out after {session.policy.limits.timeout:g} s\nto allow longer: --timeout")
    elif outcome.status or explain.mentions_silent_failure(output):
        notices += explain.hints(session.mount_plan, output, str(session.cwd))
        notices += project_hints.hints(session, output, session.run_config.command)
        if outcome.status and session.backend == "bubblewrap" and not session.policy.filesystem.host_caches:
            notices += explain.cache_hints(session.mount_plan, output)
        notices += session.settings.hints_for(output)
        argv = session.run_config.command
        if session.backend == "seatbelt":  # Elsewhere the proxy sees such a connection.
            notices += explain.host_ports(f"{' '.join(argv)}\n{output}", session.policy.network.publish)
        if outcome.status in (126, 127) and session.mount_plan.left_out:
            left_out = listing(session.mount_plan.left_out, str(session.workspace))
            notices.append(f"the system policy keeps these toolchains out of reach: {left_out}")
        if outcome.status == 127 and " " in argv[0]:
            notices.append("a command is a list of words; for a line of shell, write: -- sh -c 'LINE'")
    return notices

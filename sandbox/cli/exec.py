"""`sandbox exec`: run one command in a sandbox, then print notices and hints."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated

from sandbox.cli import shell_start
from sandbox.cli.names import Inside, with_name
from sandbox.cli.options import PolicyOptions, Resume, with_policy
from sandbox.cli.parameters import Argument, Invocation, Option
from sandbox.cli.status import StatusFile
from sandbox.egress import blocked
from sandbox.filesystem import explain
from sandbox.policy import profiles
from sandbox.runtime import inner_sandboxes
from sandbox.runtime.foreground import CommandOutcome, Foreground
from sandbox.runtime.hints import for_failure
from sandbox.runtime.job_control import JobControl
from sandbox.runtime.run_config import RunConfig
from sandbox.runtime.session import Session
from sandbox.util import progress
from sandbox.util.errors import FAILED, PolicyError
from sandbox.util.text import printable, say

SETTINGS = {"allow_interspersed_args": False}  # Options after the command's name are the command's.
JOINING_OPTIONS = ("workspace", "env", "env_file", "timeout", "user", "ask", "quiet", "status_file")


@with_name(JOINING_OPTIONS, reads_config=False)
@with_policy
def command(
    invocation: Invocation,
    argv: Annotated[list[str], Argument(metavar="-- COMMAND [ARG...]", show_default=False)],
    options: PolicyOptions,
    resume: Resume = None,
    inside: Inside = None,
    detach: Annotated[bool, Option("--detach", help="With --in: leave it running, for `attach`.")] = False,
) -> int:
    """Run a command in a sandbox. Only the workspace is writable, and only allowed hosts can be reached.

    The exit status is the command's own; 124 means a timeout, and 125 that the sandbox failed.
    """
    if inside is not None:
        from sandbox.cli import join

        return join.execute(inside, tuple(argv), options, invocation, detach=detach)
    if detach:
        raise PolicyError("--detach needs --in NAME, since any other sandbox ends with its command")
    return execute(tuple(argv), options, resume, invocation.job_control or JobControl())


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
    foreground = Foreground(job_control, ask=options.ask)
    session = Session(
        RunConfig(
            policy,
            options.workspace,
            argv,
            foreground.ask,
            resume=earlier,
            cwd=options.cwd,
            is_interactive=is_shell,
        )
    )
    session.ends_with_process = True
    if options.dry_run:
        print_plan(session)
        return 0
    if is_shell:
        files = session.policy.filesystem
        argv += shell_start.arguments(None, review=bool(files.review), read_only=files.read_only)
    status = StatusFile(options.status_file) if options.status_file else None
    with progress.showing(not options.quiet):
        session.fetch_image()
        outcome = foreground.run(session, argv, exact_status=status is not None)
    if not options.quiet:
        hints = failure_notices(
            foreground,
            outcome,
            argv,
            session.timeout,
            lambda output: for_failure(session, output, str(session.cwd), argv, outcome.status),
        )
        profile = profiles.for_command(argv[0]) if outcome.status or session.blocked else None
        if profile and profile not in policy.programs:
            hints.append(f"to give it its model's server, its settings and your key: -p {profile}")
        if refused := session.instance.refused_accesses:
            count = "1 file access was" if refused == 1 else f"{refused:,} file accesses were"
            hints.append(f"{count} refused\nto see what would allow that: sandbox learn {session.run}")
        for notice in (*blocked.summary(session.blocked), *session.notices, *hints):
            say(notice)
    for warning in (*session.warnings, *([outcome.error] if outcome.error else [])):
        say(warning)
    if status:
        requests = [asdict(request) for request in session.blocked]
        status.write(run=session.run, backend=session.backend, **outcome._asdict(), blocked=requests)
    if session.staged:
        from sandbox.cli.held import finish_review

        finish_review(
            session.run, options.quiet, may_ask=outcome.status != FAILED and job_control.in_foreground(0)
        )
    return outcome.status


def print_plan(session: Session) -> None:
    print(printable(session.describe(), keep="\n"))
    if session.staged and session.staged.resumed:
        print(f"resumes: run {session.staged.resumed}")


def failure_notices(
    foreground: Foreground,
    outcome: CommandOutcome,
    argv: tuple[str, ...],
    timeout: float | None,
    hints_for: Callable[[str], list[str]],
) -> list[str]:
    """`hints_for` is given the command's last error output."""
    output = foreground.stderr_tail.decode(errors="replace")
    notices = inner_sandboxes.hints(foreground.output_head.decode("latin-1") + output, argv)
    if outcome.timed_out:
        return [*notices, f"timed out after {timeout:g} s\nto allow longer: --timeout"]
    notices += hints_for(output) if outcome.status or explain.mentions_silent_failure(output) else []
    if outcome.status == 127 and " " in argv[0]:
        notices.append("a command is a list of words; for a line of shell, write: -- sh -c 'LINE'")
    return notices

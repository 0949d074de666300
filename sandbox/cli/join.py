"""`exec --in`, `shell --in` and `shell --name`: a command in a named sandbox, on the user's terminal."""

import os
from contextlib import closing, suppress
from pathlib import Path

from sandbox.cli import shell_start, up
from sandbox.cli.exec import failure_notices
from sandbox.cli.held import finish_review
from sandbox.cli.options import PolicyOptions
from sandbox.cli.parameters import Invocation
from sandbox.cli.status import StatusFile
from sandbox.egress.blocked import hint_for
from sandbox.filesystem import environment
from sandbox.policy.system_policy import SystemPolicy
from sandbox.runtime import lifecycle
from sandbox.runtime.client import Connection
from sandbox.runtime.foreground import CommandOutcome, Foreground
from sandbox.runtime.job_control import JobControl
from sandbox.runtime.joined import JoinedRun
from sandbox.runtime.process import RemoteJob
from sandbox.runtime.protocol import Message
from sandbox.util.errors import FAILED, PolicyError, SandboxError
from sandbox.util.pathnames import within
from sandbox.util.text import printable, say

_START_SECONDS = 0.2  # How long a detached command is watched, so that one that cannot start is reported.


def execute(
    name: str,
    argv: tuple[str, ...],
    options: PolicyOptions,
    invocation: Invocation,
    *,
    detach: bool = False,
    is_shell: bool = False,
) -> int:
    """Returns the exit status."""
    with closing(lifecycle.join(name)) as connection:
        greeting = connection.greeting
        argv += _shell_arguments(connection) if is_shell else ()
        request = {
            "op": "spawn",
            "env": _variables(options, greeting),
            "timeout": options.policy.limits.timeout,
        }
        if "user" in invocation.typed:
            request["user"] = options.policy.user
        os.umask(umask := os.umask(0o077))
        request["umask"], cwd = umask, _start_folder(invocation, greeting)
        job_control = invocation.job_control or JobControl()
        if detach:
            return _detach(connection, argv, cwd, request, options)
        return _run(connection, argv, cwd, request, options, job_control).status


def execute_in_own(
    name: str, argv: tuple[str, ...], options: PolicyOptions, resume: str | None, job_control: JobControl
) -> int:
    """Start a named sandbox that lasts as long as the shell."""
    if options.dry_run:
        return up.describe(name, options, resume)
    connection = up.start(name, options, resume, argv, tied=True)
    try:
        argv += _shell_arguments(connection)
        outcome = _run(connection, argv, connection.greeting["cwd"], {"op": "spawn"}, options, job_control)
        connection.tell("outcome", fields=outcome._asdict())
    finally:
        connection.stop(gently=True)
    closed = connection.closed or {}
    for message in (*(() if options.quiet else closed.get("notices", ())), *closed.get("warnings", ())):
        say(message)
    if connection.greeting["review"] and outcome.status != FAILED:
        finish_review(connection.greeting["run"], options.quiet, may_ask=job_control.in_foreground(0))
    return outcome.status


def _run(
    connection: Connection,
    argv: tuple[str, ...],
    cwd: str,
    request: Message,
    options: PolicyOptions,
    job_control: JobControl,
) -> CommandOutcome:
    greeting = connection.greeting
    status = StatusFile(options.status_file) if options.status_file else None
    foreground = Foreground(job_control, ask=options.ask or (greeting["asks"] and os.isatty(2)))
    run = JoinedRun(connection, cwd, request, foreground.ask, options.quiet)
    outcome = foreground.run(run, argv, exact_status=True)
    if outcome.error:
        run.process.restore_screen()

    def hints_for(output: str) -> list[str]:
        with suppress(SandboxError):
            if run.exit and not outcome.error:
                return list(
                    connection.call(
                        "hints", stderr=output, cwd=cwd, argv=argv, status=outcome.status
                    ).result()
                )
        return []

    timeout = min(filter(None, (request.get("timeout"), greeting["timeout"])), default=None)
    for notice in () if options.quiet else failure_notices(foreground, outcome, argv, timeout, hints_for):
        is_own_limit = outcome.timed_out and timeout == greeting["timeout"]
        say(hint_for(notice, greeting["name"]) if is_own_limit else notice)
    for warning in (*run.exit.get("warnings", ()), *([outcome.error] if outcome.error else [])):
        say(warning)
    if status:
        blocked = run.exit.get("blocked", [])
        status.write(run=greeting["run"], backend=greeting["backend"], **outcome._asdict(), blocked=blocked)
    return outcome


def _shell_arguments(connection: Connection) -> tuple[str, ...]:
    greeting, policy = connection.greeting, connection.call("policy").result()["effective"]
    read_only = policy.get("filesystem", {}).get("read_only", False)
    return shell_start.arguments(greeting["name"], review=greeting["review"], read_only=read_only)


def _start_folder(invocation: Invocation, greeting: Message) -> str:
    """That of -C, which need not exist on the host. Otherwise the current one, if that is in the workspace."""
    if "workspace" in invocation.typed:
        return os.path.abspath(os.path.expanduser(str(invocation.values["workspace"])))
    with suppress(OSError):
        if within(os.getcwd(), greeting["workspace"]):
            return os.getcwd()
    return str(greeting["cwd"])


def _variables(options: PolicyOptions, greeting: Message) -> dict[str, str]:
    """This terminal's own, and those of -e."""
    env = SystemPolicy.load().apply(options.policy, Path(greeting["workspace"])).env
    requested = environment.requested_variables(env, os.environ)
    if secret := next((name for name in greeting["secrets"] if name in (*env.keep, *env.set)), None):
        raise PolicyError(f"{secret} is one of this sandbox's secrets, so commands get only its placeholder")
    variables = environment.terminal_variables(os.environ) | requested
    return {name: value for name, value in variables.items() if name not in greeting["secrets"]}


def _detach(
    connection: Connection, argv: tuple[str, ...], cwd: str, request: Message, options: PolicyOptions
) -> int:
    if options.ask or options.status_file:
        raise PolicyError("--detach takes neither --ask nor --status-file")
    env, timeout, name = request["env"], request["timeout"], connection.greeting["name"]
    job = RemoteJob.spawn(
        connection,
        argv,
        None,
        text=True,
        pty=True,
        cwd=cwd,
        env=env,
        timeout=timeout,
        umask=request["umask"],
        user=request.get("user"),
        lasting=True,
    )
    job.wait_for(job.has_started)
    if job.wait_for(job.has_ended, _START_SECONDS) and job.status in (126, 127):
        lines = job.result().stdout.replace("\r\n", "\n").strip().removeprefix("sandbox: ")
        say(lines or f"{printable(argv[0])} could not be run")
        return job.status
    print(job.number)
    if job.status:
        say(
            f"job {job.number} has ended already, with status {job.status}; see: sandbox attach {name} {job.number}"
        )
    elif not options.quiet:
        say(f"to see it: sandbox attach {name} {job.number}")
    return 0

"""`sandbox shell`: open an interactive shell in a sandbox."""

from typing import Annotated

from sandbox.cli import shell_start
from sandbox.cli.exec import JOINING_OPTIONS, execute
from sandbox.cli.names import Inside, with_name
from sandbox.cli.options import PolicyOptions, Resume, with_policy
from sandbox.cli.parameters import Invocation, Option
from sandbox.runtime.job_control import JobControl
from sandbox.util.names import complete_name


@with_name(JOINING_OPTIONS, reads_config=False)
@with_policy
def command(
    invocation: Invocation,
    options: PolicyOptions,
    resume: Resume = None,
    inside: Inside = None,
    name: Annotated[
        str | None,
        Option(
            "--name",
            metavar="NAME",
            autocompletion=complete_name,
            help="Let others join it while the shell lasts.",
        ),
    ] = None,
) -> int:
    """Open your shell in a sandbox."""
    argv, job_control = shell_start.ARGV, invocation.job_control or JobControl()
    if inside is None and name is None:
        return execute(argv, options, resume, job_control, is_shell=True)
    from sandbox.cli import join

    if name is not None:
        return join.execute_in_own(name, argv, options, resume, job_control)
    return join.execute(inside or "", argv, options, invocation, is_shell=True)

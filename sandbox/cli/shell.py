"""`sandbox shell`: open an interactive shell in a sandbox."""

from typing import Annotated

import typer

from sandbox.cli.exec import JOINING_OPTIONS, execute
from sandbox.cli.names import Inside, with_name
from sandbox.cli.options import PolicyOptions, Resume, with_policy
from sandbox.runtime.job_control import JobControl
from sandbox.util.names import complete_name

# The shell is chosen inside, where an image may have other shells than the host. The fresh home has no
# start-up file: zsh would ask to make one, and the prompt would not show that this is a sandbox.
_START_SCRIPT = r"""
shell=$(command -v "${SHELL:-bash}" || command -v bash || echo /bin/sh)
case $shell in
*/zsh) PS1='(sandbox) %~ %# '; [ -e ~/.zshrc ] || : >~/.zshrc ;;
*/bash) PS1='(sandbox) \w \$ '
    [ -e ~/.bashrc ] || { echo "PS1='$PS1'" >/tmp/.bashrc && set -- --rcfile /tmp/.bashrc; } ;;
*) PS1='(sandbox) $ ' ;;
esac
export PS1
exec "$shell" "$@"
"""


@with_name(JOINING_OPTIONS, reads_config=False)
@with_policy
def command(
    context: typer.Context,
    options: PolicyOptions,
    resume: Resume = None,
    inside: Inside = None,
    name: Annotated[
        str | None,
        typer.Option(
            "--name",
            metavar="NAME",
            autocompletion=complete_name,
            help="Let others join it while the shell lasts.",
        ),
    ] = None,
) -> int:
    """Open your shell in a sandbox."""
    argv, job_control = ("/bin/sh", "-c", _START_SCRIPT.strip()), context.obj or JobControl()
    if inside is None and name is None:
        return execute(argv, options, resume, job_control, is_shell=True)
    from sandbox.cli import join

    if name is not None:
        return join.execute_in_own(name, argv, options, resume, job_control)
    return join.execute(inside or "", argv, options, context)

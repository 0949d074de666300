"""`sandbox shell`: open an interactive shell in a sandbox."""

import typer

from sandbox.cli.exec import execute
from sandbox.cli.options import PolicyOptions, Resume, with_policy
from sandbox.runtime.job_control import JobControl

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


@with_policy
def command(context: typer.Context, options: PolicyOptions, resume: Resume = None) -> int:
    """Open your shell in a sandbox."""
    return execute(
        ("/bin/sh", "-c", _START_SCRIPT.strip()), options, resume, context.obj or JobControl(), is_shell=True
    )

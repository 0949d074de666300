"""The command line that starts `sandbox shell` inside, with its prompt, history and editor."""

import os

from sandbox.util import facts

# The shell and the editor are chosen inside, where an image may have other programs than the host.
# Our start-up file runs the home's own first, so that cannot hide the prompt's mark or choose the host's history.
_SCRIPT = r"""# sandbox shell
SANDBOX_PROMPT=$1 desktop=$3
works() {
    program=${1%% *}
    case " $desktop " in *" ${program##*/} "*) return 1 ;; esac
    [ -n "$program" ] && command -v "$program" >/dev/null
}
for editor in "$EDITOR" "$VISUAL" "$2" nano vim vi ''; do works "$editor" && break; done
works "$VISUAL" || unset VISUAL
if [ -n "$editor" ]; then export EDITOR="$editor"; else unset EDITOR; fi

shell=$(command -v "${SHELL:-bash}" || command -v bash || echo /bin/sh)
start=${TMPDIR:-/tmp}/.sandbox-shell-$$
last='HISTSIZE=10000; case $PS1 in "$SANDBOX_PROMPT"*) ;; *) PS1="$SANDBOX_PROMPT $PS1" ;; esac; export PS1'
set --
case $shell in
*/bash) printf '%s\n' "PS1='\w \\$ '; [ ! -r ~/.bashrc ] || . ~/.bashrc" "$last" \
        'HISTFILE=~/.sandbox_history.bash HISTFILESIZE=10000; shopt -s histappend' \
        'PROMPT_COMMAND="${PROMPT_COMMAND:+$PROMPT_COMMAND
        }history -a"; command rm -f "$BASH_SOURCE"' >"$start" && set -- --rcfile "$start" ;;
*/zsh) mkdir -p "$start" && export ZDOTDIR="$start" && {
    echo '_ours=$ZDOTDIR; unset ZDOTDIR; [ ! -r ~/.zshenv ] || . ~/.zshenv' >"$start/.zshenv"
    echo '_own=${ZDOTDIR:-$HOME} ZDOTDIR=$_ours' >>"$start/.zshenv"
    printf '%s\n' 'command rm -rf "$_ours"; ZDOTDIR=$_own; unset _ours _own' \
        "PS1='%~ %# '; "'[ ! -r "$ZDOTDIR/.zshrc" ] || . "$ZDOTDIR/.zshrc"' "$last" \
        'HISTFILE=~/.sandbox_history.zsh SAVEHIST=10000; setopt inc_append_history' >"$start/.zshrc"
    [ -e ~/.zshrc ] || true >~/.zshrc; } 2>/dev/null ;;
esac
export SANDBOX_PROMPT PS1="$SANDBOX_PROMPT"' $PWD $ '
exec "$shell" "$@"
"""
ARGV = ("/bin/sh", "-c", _SCRIPT.strip(), "sh")


def arguments(name: str | None, *, review: bool, read_only: bool) -> tuple[str, ...]:
    """What follows `ARGV`, once the sandbox's final policy is known."""
    mode = "review" if review else "read-only" if read_only else "in place"
    settings = facts.load("filesystem/git_settings.toml")
    # A container does not get the host's EDITOR, but may have the same program.
    editor = os.path.basename(os.environ.get("EDITOR", "").partition(" ")[0])
    return (
        f"(sandbox) [{f'{name}, ' if name else ''}{mode}]",
        editor,
        " ".join(settings["programs"]["desktop"]),
    )

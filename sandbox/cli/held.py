"""Code shared by `diff`, `apply` and `discard`, and the prompt at the end of a `--review` run."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from sandbox.audit import runs
from sandbox.review.store import ChangeStore
from sandbox.util.errors import SandboxError
from sandbox.util.text import pluralize, printable, say

if TYPE_CHECKING:
    from sandbox.review.changes import Changes

Run = Annotated[str, Argument(metavar="RUN", help="A run id, an id prefix, or `last`.")]
Paths = Annotated[list[str] | None, Argument(metavar="[PATH]...", help="Only these files and folders.")]
_MAX_LISTED = 20


def changes_of(run: str, workspace: str) -> "Changes":
    from sandbox.review.changes import Changes

    return Changes(runs.find(run, Path(workspace).expanduser().resolve()))


def resolve_paths(changes: "Changes", paths: list[str] | None) -> list[str]:
    """As for git, paths start at the current folder. From outside the workspace they start at its top."""
    store = ChangeStore(changes.run)
    if paths and store.exists() and Path.cwd().is_relative_to(store.load().roots[0]):
        return [path and os.path.abspath(path) for path in paths]
    return paths or []


def wants_colour(descriptor: int) -> bool:
    return os.isatty(descriptor) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def apply(changes: "Changes", paths: list[str], *, flagged: bool = False, overwrite: bool = False) -> None:
    """Apply changes and list the flagged ones that were held back. On a terminal, offer to apply those too."""
    applied = changes.apply(*paths, flagged=flagged, overwrite=overwrite)
    if applied.paths or not applied.held_back:
        count = pluralize(len(applied.paths), "change")
        say(f"applied {count}; to take that back: sandbox apply --undo {changes.run}")
    if not applied.held_back:
        return
    lines = [printable(f"  {path}: {why}") for path, why in applied.held_back.items()]
    if not flagged and _can_ask():
        say("\n".join(["held back:", *lines]))
        if _ask("apply these too? [y/N] ") in ("y", "yes"):
            apply(changes, paths, flagged=True, overwrite=overwrite)
        return
    if len(lines) > _MAX_LISTED:
        lines[_MAX_LISTED:] = [f"  and {len(lines) - _MAX_LISTED:,} more"]
    hint = [] if flagged else [f"to apply one: sandbox apply {changes.run} PATH; or all of them: --flagged"]
    say("\n".join(["held back:", *lines, *hint]))


def finish_review(run: str, quiet: bool, *, may_ask: bool = True) -> None:
    """End a run: on a terminal, ask what to do with its changes; elsewhere, say that they are held."""
    if quiet or not ChangeStore(run).exists():
        return
    from sandbox.review.changes import Changes

    changes = Changes(run)
    try:
        with suppress(KeyboardInterrupt):
            if changes and may_ask and _can_ask() and os.isatty(1):
                _prompt_for_action(changes)
        if changes:
            say(f"changes are held for review: sandbox diff {run}, then apply or discard")
    except SandboxError as error:
        say(str(error))


def _prompt_for_action(changes: "Changes") -> None:
    sys.stderr.write(changes.diff(stat=True, colour=wants_colour(2)))
    while (answer := _ask("apply / show diff / keep / discard? [a/s/K/d] ")) not in ("", "k", "keep"):
        if answer in ("s", "show", "diff", "show diff"):
            sys.stderr.write(changes.diff(colour=wants_colour(2)))
        elif answer in ("a", "apply"):
            try:
                apply(changes, [])
                return
            except SandboxError as error:
                say(str(error))
        elif answer == "discard" or (answer == "d" and _ask("discard them for good? [y/N] ") in ("y", "yes")):
            changes.discard()
            say("discarded")
            return


def _can_ask() -> bool:
    try:
        return os.isatty(2) and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return os.isatty(0) and os.isatty(2)


def _ask(question: str) -> str:
    import termios

    # With an escape sequence a run can make the terminal send input (terminal escape injection), so discard
    # whatever came before the question.
    with suppress(termios.error):
        termios.tcflush(0, termios.TCIFLUSH)
    print(f"sandbox: {question}", end="", file=sys.stderr, flush=True)
    return os.read(0, 1024).decode(errors="replace").strip().lower()

"""Code shared by `diff`, `apply` and `discard`, and the prompt at the end of a `--review` run."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from sandbox.audit import runs
from sandbox.cli.parameters import Argument
from sandbox.cli.questions import ask, can_ask, wants_colour
from sandbox.review.store import ChangeStore
from sandbox.util import progress
from sandbox.util.errors import SandboxError
from sandbox.util.names import run_of
from sandbox.util.text import listing, pluralize, printable, say

if TYPE_CHECKING:
    from sandbox.review.changes import Changes

Run = Annotated[
    str,
    Argument(
        metavar="RUN",
        autocompletion=runs.complete_run,
        help="A sandbox's name, a run id or prefix, or `last`.",
    ),
]
OptionalRun = Annotated[
    str | None,
    Argument(
        metavar="RUN",
        autocompletion=runs.complete_run,
        help="A sandbox's name, a run id or prefix, or `last`. By default, the latest held changes.",
    ),
]
Paths = Annotated[list[str] | None, Argument(metavar="PATH", help="Only these files and folders.")]
_RUN_NAME = re.compile(r"(?i)\s*(last|[0-9a-f]*)\s*")
_MAX_LISTED = 20


def changes_of(run: str, workspace: str) -> "Changes":
    from sandbox.review.changes import Changes

    return Changes(runs.find(run, Path(workspace).expanduser().resolve()))


def select(
    run: str | None, paths: list[str] | None, workspace: str, *, applied: bool = False
) -> tuple["Changes", list[str]]:
    """The changes and the paths that a command line means. A first word that cannot name a run is a path."""
    names = paths or []
    if run and (named := run_of(run)) and os.path.lexists(run) and not _is_here(named, workspace):
        raise SandboxError(
            f"{run} is a path here, and a sandbox in another workspace: write ./{run}, or {named}"
        )
    if run is not None and (_RUN_NAME.fullmatch(run) or run_of(run)):
        try:
            changes = changes_of(run, workspace)
        except SandboxError as error:
            cure = f"\nfor the path of that name, write ./{run}" * os.path.lexists(run)
            raise SandboxError(f"{error}{cure}") from None
    else:
        changes, names = _latest(workspace, applied), names if run is None else [run, *names]
    # As for git, paths start at the current folder. From outside the workspace they start at its top.
    if names and Path.cwd().is_relative_to(workspace_of(changes)):
        names = [name and os.path.abspath(name) for name in names]
    return changes, names


def _is_here(run: str, workspace: str) -> bool:
    top = runs.start_event(run).get("workspace")
    return isinstance(top, str) and Path(workspace).expanduser().resolve().is_relative_to(top)


def _latest(workspace: str, applied: bool) -> "Changes":
    from sandbox.review import latest

    folder = Path(workspace).expanduser().resolve()
    if (found := next(latest.applied(folder) if applied else latest.held(folder), None)) is None:
        what = "no changes to undo" if applied else "no held changes"
        raise SandboxError(
            f"{runs.workspace_of(folder)} has {what}; `sandbox runs` lists the runs of all workspaces"
        )
    return found


def workspace_of(changes: "Changes") -> str:
    store = ChangeStore(changes.run)
    return store.load().roots[0] if store.exists() else os.getcwd()


def apply(
    changes: "Changes",
    paths: list[str],
    *,
    flagged: bool = False,
    overwrite: bool = False,
    merge: bool = False,
    may_ask: bool = True,
) -> None:
    """Apply changes and list the flagged ones that were held back. On a terminal, offer to apply those too."""
    with progress.showing():
        applied = changes.apply(*paths, flagged=flagged, overwrite=overwrite, merge=merge)
    if applied.merged:
        say(f"merged with your edits: {listing(applied.merged, '')}")
    if applied.bytecode:
        say(f"left out {pluralize(len(applied.bytecode), 'byte-code file')}, as those are never applied")
    if applied.paths or not applied.held_back:
        count = (
            pluralize(len(applied.paths), "change")
            if applied.paths
            else "the changes, of which none is to a file"
        )
        undo = f"; to take that back: sandbox apply --undo {changes.run}" * ChangeStore(changes.run).exists()
        say(f"applied {count}{undo}")
    if not applied.held_back:
        return
    # In a subfolder, they are listed as `select` reads them there.
    is_below = (top := Path(workspace_of(changes))) in Path.cwd().parents
    lines = [
        printable(f"  {os.path.relpath(top / path) if is_below and not os.path.isabs(path) else path}: {why}")
        for path, why in applied.held_back.items()
    ]
    if not flagged and may_ask and can_ask():
        say("\n".join(["held back:", *lines]))
        if ask("apply these too? [y/N] ") in ("y", "yes"):
            apply(changes, paths, flagged=True, overwrite=overwrite, merge=merge)
        return
    if len(lines) > _MAX_LISTED:
        lines[_MAX_LISTED:] = [
            f"  and {len(lines) - _MAX_LISTED:,} more, which `sandbox diff {changes.run}` lists"
        ]
    hint = (
        []
        if flagged
        else [
            f"to apply one, name it as it is listed: sandbox apply {changes.run} PATH; or all of them: --flagged"
        ]
    )
    say("\n".join(["held back:", *lines, *hint]))


def apply_chosen(
    changes: "Changes", paths: list[str], *, overwrite: bool = False, merge: bool = False
) -> None:
    """Ask about each file, and then apply those that the user wants."""
    from sandbox.cli.chooser import choose

    if chosen := choose(changes, paths):
        apply(changes, chosen, overwrite=overwrite, merge=merge, may_ask=False)
    else:
        say("nothing was applied")


def finish_review(run: str, quiet: bool, *, may_ask: bool = True) -> None:
    """End a run: on a terminal, ask what to do with its changes; elsewhere, say that they are held."""
    if quiet or not ChangeStore(run).exists():
        return
    from sandbox.review.changes import Changes

    changes = Changes(run)
    try:
        with suppress(KeyboardInterrupt):
            if changes and may_ask and can_ask() and os.isatty(1):
                _prompt_for_action(changes)
        if changes:
            say(f"changes are held for review: sandbox diff {run}, then apply or discard")
    except SandboxError as error:
        say(str(error))


def _prompt_for_action(changes: "Changes") -> None:
    from sandbox.cli import pager
    from sandbox.cli.chooser import choose

    sys.stderr.write(changes.diff(stat=True, colour=wants_colour(2)))
    question = "choose files / apply / show diff / keep / discard? [c/a/s/K/d] "
    while (answer := ask(question)) not in ("", "k", "keep"):
        if answer in ("s", "show", "diff", "show diff"):
            pager.show(changes.diff(colour=wants_colour(2)), sys.stderr, workspace_of(changes))
        elif answer in ("a", "apply", "c", "choose", "choose files"):
            try:
                return _apply_or_merge(changes, choose(changes, []) if answer[0] == "c" else None)
            except SandboxError as error:
                say(str(error))
        elif answer == "discard" or (answer == "d" and ask("discard them for good? [y/N] ") in ("y", "yes")):
            changes.discard()
            return say("discarded")
    return None


def _apply_or_merge(changes: "Changes", chosen: list[str] | None) -> None:
    """Apply the `chosen` paths, or everything if the user was not asked to choose."""
    from sandbox.review.conflict_error import ConflictError

    if chosen == []:
        return say("nothing was applied")
    try:
        return apply(changes, chosen or [], may_ask=chosen is None)
    except ConflictError as error:
        say(str(error))
        if error.can_merge and ask("merge now? [y/N] ") in ("y", "yes"):
            return apply(changes, chosen or [], merge=True, may_ask=chosen is None)
    return None

"""`sandbox diff`: show a run's held changes."""

import json
import sys
from typing import Annotated

from typer import Option

from sandbox.cli import held, pager
from sandbox.cli.options import Workspace
from sandbox.cli.questions import wants_colour
from sandbox.util.errors import SandboxError
from sandbox.util.text import printable, say


def command(
    run: held.OptionalRun = None,
    paths: held.Paths = None,
    stat: Annotated[bool, Option("--stat", help="Only the summary.")] = False,
    as_json: Annotated[bool, Option("--json", help="The summary as JSON.")] = False,
    patch: Annotated[bool, Option("--patch", help="Only a patch, for `git apply`.")] = False,
    workspace: Workspace = ".",
) -> None:
    """Show a run's held changes. Files that the host would run or trust come first."""
    if stat + as_json + patch > 1:
        raise SandboxError("choose one of --stat, --json and --patch")
    changes, selected = held.select(run, paths, workspace)
    if as_json:
        print(json.dumps(changes.summary(*selected)))
    elif patch:
        sys.stdout.buffer.write(changes.patch(*selected))
        summary = changes.summary(*selected)
        if flagged := [printable(file["path"]) for file in summary["files"] if file["flag"]]:
            say(f"`git apply` holds nothing back, and these are flagged: {', '.join(flagged)}")
        if summary["refs"] or summary["staged"] or summary["ignored"]:
            say("a patch leaves out commits, the index and ignored folders")
    else:
        text = changes.diff(*selected, stat=stat, colour=wants_colour(1))
        pager.show(text, sys.stdout, held.workspace_of(changes))

"""Choosing on a terminal which of a run's changes to apply, one question each."""

import sys
from collections.abc import Mapping
from typing import Any

from sandbox.cli import pager
from sandbox.cli.questions import ask, wants_colour
from sandbox.review.changes import Changes
from sandbox.review.patches import quote
from sandbox.util.pathnames import folders_above, topmost_of
from sandbox.util.text import pluralize, printable, say

_HELP = """y: apply it   n: keep it held   s: show it   a: apply it and the rest, except what is flagged
d: apply what you have chosen so far   q: apply nothing"""


def choose(changes: Changes, paths: list[str]) -> list[str]:
    """The paths that the user wants applied. There are none if the user quits."""
    summary, chosen = changes.summary(*paths), list[str]()
    flagged = {flag["path"]: flag for flag in summary["flagged"]}
    conflicts = {conflict["path"]: conflict["reason"] for conflict in summary["conflicts"]}
    choices, take_rest = _choices(summary), False
    say(_HELP)
    for number, (path, description) in enumerate(choices.items(), 1):
        warning = f" (flagged: {flagged[path]['reason']})" if path in flagged else ""
        note = f" (conflict: {conflicts[path]})" if path in conflicts else ""
        question = printable(f"({number}/{len(choices)}) {description}{warning}{note} [y/N/s/a/d/q] ")
        answer = "y" if take_rest and not warning else "n" if take_rest else None
        while answer not in ("y", "n", "", "a", "d", "q"):
            if answer == "s":
                pager.show(changes.diff(path, colour=wants_colour(2)), sys.stderr, summary["workspace"])
            elif answer is not None:
                say(_HELP)
            answer = ask(question, at_end_of_input="q")
            answer = {"yes": "y", "no": "n"}.get(answer, answer)
        if answer in ("d", "q"):
            return chosen if answer == "d" else []
        take_rest = take_rest or answer == "a"
        chosen += [path] if answer == "y" or (answer == "a" and not warning) else []
    return chosen


def _choices(summary: Mapping[str, Any]) -> dict[str, str]:
    """A path for each question, with its description. A folder stands for what is in it, unless that is flagged."""
    choices = {
        file["path"]: f"{file['status']} {quote(file['path'])}"
        for file in summary["files"]
        if not file["flag"]
    }
    for folder in summary["ignored"]:
        choices[folder["path"]] = (
            f"ignored {quote(folder['path'])}/, {pluralize(folder['files'], 'unreviewed file')}"
        )
    for repository in (each["repository"] for each in (*summary["refs"], *summary["staged"])):
        choices[repository] = f"the commits, refs and index in {quote(repository)}"
    top, parents = topmost_of(f"/{path}" for path in choices), folders_above(f"/{path}" for path in choices)
    choices = {
        path: text + ", and all that is in it" * (f"/{path}" in parents)
        for path, text in choices.items()
        if top(f"/{path}") == f"/{path}"
    }
    return choices | {
        flag["path"]: choices.get(flag["path"], quote(flag["path"]))
        for flag in summary["flagged"]
        if not flag["refused"]
    }

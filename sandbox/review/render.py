"""Formatting an overview as coloured lines for a terminal.

Names, commit messages and content are untrusted. Only `render` escapes them in full, so every line must pass
through it.
"""

import os
from collections.abc import Iterable, Iterator

from sandbox.review.bytecode import is_cache
from sandbox.review.overview import JsonObject
from sandbox.review.patches import quote
from sandbox.util.text import pluralize, printable

StyledLine = tuple[str, str]  # The text and its ANSI style.
_BOLD, _RED, _GREEN, _YELLOW, _CYAN, _BOLD_RED = "1", "31", "32", "33", "36", "1;31"
_USUAL_MODES = {"file": ("644", "664"), "folder": ("755", "775")}
_STATUS_STYLES = {"added": _GREEN, "deleted": _RED}


def render(lines: Iterable[StyledLine], colour: bool) -> Iterator[str]:
    """Escape each line against terminal escape injection, then add its colour."""
    for text, style in lines:
        safe = printable(text, keep="\t")
        yield f"\x1b[{style}m{safe}\x1b[0m\n" if colour and style else f"{safe}\n"


def summary(run: str, data: JsonObject) -> Iterator[StyledLine]:
    yield f"Run {run} in {quote(data['workspace'])}", _BOLD
    if data["live"]:
        yield "It is still going, so there may be more to apply than this shows.", _YELLOW
    flagged = [
        (
            f"  ! {quote(flag['path'])}: {flag['reason']}{' (never applied)' if flag['refused'] else ''}",
            _BOLD_RED,
        )
        for flag in data["flagged"]
    ]
    sections: dict[str, list[StyledLine]] = {
        "Flagged, and held back unless you name or confirm them": flagged,
        "Conflicts": [
            (f"  {quote(conflict['path'])}: {conflict['reason']}", _YELLOW) for conflict in data["conflicts"]
        ],
        "Git": list(_git(data)),
        "Files": [*map(_file, data["files"]), *(line for each in data["ignored"] for line in _ignored(each))],
        "Only in commits or the index, and not in the files above": list(map(_version, data["only_in_git"])),
    }
    for title, lines in sections.items():
        if lines:
            yield from (("", ""), (f"{title}:", _BOLD), *lines)
    if not any(sections.values()):
        yield "Only git's reflogs changed." if data["writes"] else "There is nothing to apply.", ""
    if caches := [path for path in data["left_out"] if is_cache(path)]:
        folders = sorted(
            {quote(os.path.dirname(path) or ".") for path in caches if not path.endswith("__pycache__")}
        )
        yield from (
            ("", ""),
            (f"Byte-code caches are never applied. Left out in: {_first_paths(folders)}", ""),
        )


def _git(data: JsonObject) -> Iterator[StyledLine]:
    listed = set[str]()
    for update in data["refs"]:
        location = "" if update["repository"] == ".git" else f" in {quote(update['repository'])}"
        name = update["name"].replace("refs/heads/", "branch ", 1).replace("refs/tags/", "tag ", 1)
        name = "stash entry" if name == "refs/stash" and not (update["old"] and update["new"]) else name
        details = ["new"] if not update["old"] else ["deleted"] if not update["new"] else []
        if update["new"] and not update["added"]:
            details.append(
                f"now {update['new'].removeprefix('ref: ') if ' ' in update['new'] else update['new'][:10]}"
            )
        details += [f"gains {pluralize(update['added'], 'commit')}"] if update["added"] else []
        details += [f"loses {pluralize(update['dropped'], 'commit')}"] if update["dropped"] else []
        tip = f" ({update['old_subject']})" if update["old_subject"] else ""
        yield f"  {name}{location}: {', '.join(details)}{tip}", _YELLOW if update["dropped"] else ""
        for commit in (commit for commit in update["commits"] if commit["id"] not in listed):
            listed.add(commit["id"])
            files = f": {_first_paths(list(map(quote, commit['files'])))}" if commit["files"] else ""
            yield f"    {commit['id'][:10]} {commit['subject']} ({commit['author']}){files}", _CYAN
    for staged in data["staged"]:
        location = "" if staged["repository"] == ".git" else f" in {quote(staged['repository'])}"
        yield f"  index{location}: {_first_paths(list(map(quote, staged['paths'])))}", ""


def _first_paths(paths: list[str]) -> str:
    """Only for paths that another line names, or that are not applied."""
    return ", ".join(paths[:5]) + (f" and {len(paths) - 5:,} more" if len(paths) > 5 else "")


def _file(file: JsonObject) -> StyledLine:
    old, new = file["old"] or {}, file["new"] or {}
    entry, details = new or old, []
    if old and new and old["kind"] != new["kind"]:
        details.append(f"was a {old['kind']}")
    elif old and new and old.get("mode") != new.get("mode"):
        details.append(f"mode {old['mode']} -> {new['mode']}")
    elif not old and new.get("mode") not in _USUAL_MODES.get(new["kind"], (None,)):
        details.append(f"mode {new['mode']}")
    if entry["kind"] == "symlink":
        details.append(f"-> {quote(entry['target'])}")
    elif file["lines_added"] is None:
        details.append(f"{pluralize(entry.get('size', 0), 'byte')}, not shown")
    elif file["lines_added"] or file["lines_removed"]:
        details.append(f"+{file['lines_added']} -{file['lines_removed']}")
    name = quote(file["path"]) + ("/" if entry["kind"] == "folder" else "")
    is_flagged = bool(file.get("flag"))
    style = _BOLD_RED if is_flagged else _STATUS_STYLES.get(file["status"], "")
    return f"  {'!' if is_flagged else ' '} {file['status']:<8}{name}  {', '.join(details)}".rstrip(), style


def _version(file: JsonObject) -> StyledLine:
    holder = f"commit {file['commit'][:10]}" if file["commit"] else file["ref"] or "the index"
    return f"{_file(file)[0]}  (in {holder})", _YELLOW


def _ignored(folder: JsonObject) -> Iterator[StyledLine]:
    counts = ", ".join(
        f"{folder[status]:,} {status}" for status in ("added", "changed", "deleted") if status in folder
    )
    warning = "; holds unreviewed code" if "added" in folder or "changed" in folder else ""
    yield (
        f"    ignored {quote(folder['path'])}/  {pluralize(folder['files'], 'file')}: {counts}{warning}",
        _YELLOW,
    )
    for file in folder["replaces"]:
        name = quote(file["path"]) + ("/" if file["old"]["kind"] == "folder" else "")
        yield f"      {file['status']:<8}{name}", _STATUS_STYLES.get(file["status"], "")


def coloured(diff: Iterable[str]) -> Iterator[StyledLine]:
    in_header = True
    for line in diff:
        if line[:1].isalpha() or line.startswith("@@"):  # Every line of content or of a message has a prefix.
            in_header = line[0] != "@"
        is_bold = in_header and not line.startswith(" ")
        yield line, _BOLD if is_bold else {"+": _GREEN, "-": _RED, "@": _CYAN}.get(line[:1], "")

"""Formatting an overview as coloured lines for a terminal.

Names, commit messages and content are untrusted. Only `render` escapes them in full, so every line must pass
through it.
"""

from collections.abc import Iterable, Iterator

from sandbox.review.overview import JsonObject
from sandbox.review.patches import quote
from sandbox.util.text import pluralize, printable

StyledLine = tuple[str, str]  # The text and its ANSI style.
_BOLD, _RED, _GREEN, _YELLOW, _CYAN, _BOLD_RED = "1", "31", "32", "33", "36", "1;31"
_MAX_REFS_SHOWN = 20


def render(lines: Iterable[StyledLine], colour: bool) -> Iterator[str]:
    """Escape each line against terminal escape injection, then add its colour."""
    for text, style in lines:
        safe = printable(text, keep="\t")
        yield f"\x1b[{style}m{safe}\x1b[0m\n" if colour and style else f"{safe}\n"


def summary(run: str, data: JsonObject) -> Iterator[StyledLine]:
    yield f"Run {run} in {quote(data['workspace'])}", _BOLD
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
        "Files": [*map(_file, data["files"]), *map(_ignored, data["ignored"])],
    }
    for title, lines in sections.items():
        if lines:
            yield from (("", ""), (f"{title}:", _BOLD), *lines)
    if not any(sections.values()):
        yield "Only git's own notes changed.", ""


def _git(data: JsonObject) -> Iterator[StyledLine]:
    for update in data["refs"][:_MAX_REFS_SHOWN]:
        location = "" if update["repository"] == ".git" else f" in {quote(update['repository'])}"
        name = update["name"].replace("refs/heads/", "branch ", 1).replace("refs/tags/", "tag ", 1)
        details = ["new"] if not update["old"] else ["deleted"] if not update["new"] else []
        if update["new"] and not update["added"]:
            details.append(
                f"now {update['new'].removeprefix('ref: ') if ' ' in update['new'] else update['new'][:10]}"
            )
        details += [f"gains {pluralize(update['added'], 'commit')}"] if update["added"] else []
        details += [f"loses {pluralize(update['dropped'], 'commit')}"] if update["dropped"] else []
        yield f"  {name}{location}: {', '.join(details)}", _YELLOW if update["dropped"] else ""
        for commit in update["commits"]:
            files = _first_paths(commit["files"])
            yield f"    {commit['id'][:10]} {commit['subject']} ({commit['author']}){files}", _CYAN
    if len(data["refs"]) > _MAX_REFS_SHOWN:
        yield f"  and {pluralize(len(data['refs']) - _MAX_REFS_SHOWN, 'more ref')}; --json lists them", ""
    for staged in data["staged"]:
        location = "" if staged["repository"] == ".git" else f" in {quote(staged['repository'])}"
        yield f"  index{location}{_first_paths(staged['paths'])}", ""


def _first_paths(paths: list[str]) -> str:
    more = f" and {len(paths) - 5:,} more" if len(paths) > 5 else ""
    return f": {', '.join(map(quote, paths[:5]))}{more}" if paths else ""


def _file(file: JsonObject) -> StyledLine:
    old, new = file["old"] or {}, file["new"] or {}
    entry, details = new or old, []
    if old and new and old["kind"] != new["kind"]:
        details.append(f"was a {old['kind']}")
    elif old and new and old.get("mode") != new.get("mode"):
        details.append(f"mode {old['mode']} -> {new['mode']}")
    elif not old and new["kind"] == "file" and new["mode"] not in ("644", "664"):
        details.append(f"mode {new['mode']}")
    if entry["kind"] == "symlink":
        details.append(f"-> {quote(entry['target'])}")
    elif file["lines_added"] is None:
        details.append(pluralize(entry.get("size", 0), "byte"))
    elif file["lines_added"] or file["lines_removed"]:
        details.append(f"+{file['lines_added']} -{file['lines_removed']}")
    name = quote(file["path"]) + ("/" if entry["kind"] == "folder" else "")
    style = _BOLD_RED if file["flag"] else {"added": _GREEN, "deleted": _RED}.get(file["status"], "")
    return f"  {'!' if file['flag'] else ' '} {file['status']:<8}{name}  {', '.join(details)}".rstrip(), style


def _ignored(folder: JsonObject) -> StyledLine:
    counts = ", ".join(
        f"{folder[status]:,} {status}" for status in ("added", "changed", "deleted") if status in folder
    )
    return f"    ignored {quote(folder['path'])}/  {pluralize(folder['files'], 'file')}: {counts}", ""


def coloured(diff: Iterable[str]) -> Iterator[StyledLine]:
    in_header = True
    for line in diff:
        if line.startswith(("diff ", "Not shown", "@@")):
            in_header = line[0] != "@"
        yield line, _BOLD if in_header else {"+": _GREEN, "-": _RED, "@": _CYAN}.get(line[:1], "")

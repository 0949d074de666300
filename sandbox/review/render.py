"""An overview as lines for a terminal, each with a colour. Nothing here has been escaped yet."""

from collections.abc import Iterable, Iterator

from sandbox.review.overview import Data
from sandbox.review.patches import quote
from sandbox.util.text import pluralize, printable

Line = tuple[str, str]  # The text and its ANSI style.
_BOLD, _RED, _GREEN, _YELLOW, _CYAN, _ALARM = "1", "31", "32", "33", "36", "1;31"
_MOST_REFS = 20


def render(lines: Iterable[Line], colour: bool) -> Iterator[str]:
    for text, style in lines:
        safe = printable(text, keep="\t")
        yield f"\x1b[{style}m{safe}\x1b[0m\n" if colour and style else f"{safe}\n"


def summary(run: str, data: Data) -> Iterator[Line]:
    yield f"Run {run} in {quote(data['workspace'])}", _BOLD
    flagged = [
        (
            f"  ! {quote(flag['path'])}: {flag['reason']}{' (never applied)' if flag['refused'] else ''}",
            _ALARM,
        )
        for flag in data["flagged"]
    ]
    sections: dict[str, list[Line]] = {
        "Flagged, and held back unless you name or confirm them": flagged,
        "Conflicts": [(f"  {quote(each['path'])}: {each['reason']}", _YELLOW) for each in data["conflicts"]],
        "Git": list(_git(data)),
        "Files": [*map(_file, data["files"]), *map(_ignored, data["ignored"])],
    }
    for title, lines in sections.items():
        if lines:
            yield from (("", ""), (f"{title}:", _BOLD), *lines)
    if not any(sections.values()):
        yield "Only git's own notes changed.", ""


def _git(data: Data) -> Iterator[Line]:
    for move in data["refs"][:_MOST_REFS]:
        place = "" if move["repository"] == ".git" else f" in {quote(move['repository'])}"
        name = move["name"].replace("refs/heads/", "branch ", 1).replace("refs/tags/", "tag ", 1)
        facts = ["new"] if not move["old"] else ["deleted"] if not move["new"] else []
        if move["new"] and not move["added"]:
            facts.append(
                f"now {move['new'].removeprefix('ref: ') if ' ' in move['new'] else move['new'][:10]}"
            )
        facts += [f"gains {pluralize(move['added'], 'commit')}"] if move["added"] else []
        facts += [f"loses {pluralize(move['dropped'], 'commit')}"] if move["dropped"] else []
        yield f"  {name}{place}: {', '.join(facts)}", _YELLOW if move["dropped"] else ""
        for commit in move["commits"]:
            yield (
                f"    {commit['id'][:10]} {commit['subject']} ({commit['author']}){_some(commit['files'])}",
                _CYAN,
            )
    if len(data["refs"]) > _MOST_REFS:
        yield f"  and {pluralize(len(data['refs']) - _MOST_REFS, 'more ref')}; --json lists them", ""
    for each in data["staged"]:
        place = "" if each["repository"] == ".git" else f" in {quote(each['repository'])}"
        yield f"  index{place}{_some(each['paths'])}", ""


def _some(paths: list[str]) -> str:
    more = f" and {len(paths) - 5:,} more" if len(paths) > 5 else ""
    return f": {', '.join(map(quote, paths[:5]))}{more}" if paths else ""


def _file(file: Data) -> Line:
    old, new = file["old"] or {}, file["new"] or {}
    now, facts = new or old, []
    if old and new and old["kind"] != new["kind"]:
        facts.append(f"was a {old['kind']}")
    elif old and new and old.get("mode") != new.get("mode"):
        facts.append(f"mode {old['mode']} -> {new['mode']}")
    elif not old and new["kind"] == "file" and new["mode"] not in ("644", "664"):
        facts.append(f"mode {new['mode']}")
    if now["kind"] == "symlink":
        facts.append(f"-> {quote(now['target'])}")
    elif file["lines_added"] is None:
        facts.append(pluralize(now.get("size", 0), "byte"))
    elif file["lines_added"] or file["lines_removed"]:
        facts.append(f"+{file['lines_added']} -{file['lines_removed']}")
    name = quote(file["path"]) + ("/" if now["kind"] == "folder" else "")
    style = _ALARM if file["flag"] else {"added": _GREEN, "deleted": _RED}.get(file["status"], "")
    return f"  {'!' if file['flag'] else ' '} {file['status']:<8}{name}  {', '.join(facts)}".rstrip(), style


def _ignored(folder: Data) -> Line:
    counts = ", ".join(
        f"{folder[status]:,} {status}" for status in ("added", "changed", "deleted") if status in folder
    )
    return f"    ignored {quote(folder['path'])}/  {pluralize(folder['files'], 'file')}: {counts}", ""


def coloured(diff: Iterable[str]) -> Iterator[Line]:
    in_header = True
    for line in diff:
        if line.startswith(("diff ", "Not shown", "@@")):
            in_header = line[0] != "@"
        yield line, _BOLD if in_header else {"+": _GREEN, "-": _RED, "@": _CYAN}.get(line[:1], "")

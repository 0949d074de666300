"""Parse and write git config files without git, which can run an untrusted repository's code."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from sandbox.policy.files import read_small
from sandbox.util import regex
from sandbox.util.errors import PolicyError

# `section[.subsection].name`, with the section and the name in lower case, and the value.
ConfigEntry = tuple[str, str]

_TOKEN = regex.lazy(
    r"""\s+ | [#;][^\n]*
    | \[ (?P<section>[A-Za-z0-9.-]+) (?:[ \t]+ "(?P<subsection>(?:[^"\\\n]|\\.)*+)")? \]
    | (?P<name>[A-Za-z][A-Za-z0-9-]*) [ \t]*
      (?: = (?P<value>(?:[^"\\\n#;] | \\[\s\S] | "(?:[^"\\\n]|\\[\s\S])*+")*+) | (?=\n|\Z) )""",
    re.VERBOSE | re.ASCII,
)
_QUOTING = regex.lazy(r'"|\\([\s\S])')
_GLOB_PART = regex.lazy(
    r"(?P<deep>(?<![^/])\*\*+(?:/|\Z))|\*+|\[(?P<negated>[!^])?(?P<members>\]?[^\]]*)\]|\\?.", re.DOTALL
)
_ESCAPES = {"n": "\n", "t": "\t", "b": "\b", "\n": ""}
_MAX_INCLUDES = 50
_MAX_GLOB_LENGTH = 2048


def read_text(path: str) -> str:
    """The text of a small metadata file. It is empty if the file is missing, unreadable, special or too large."""
    try:
        return decode(read_small(path))
    except (PolicyError, ValueError):
        return ""


def decode(content: bytes) -> str:
    return content.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")


def parse(text: str) -> tuple[list[ConfigEntry], bool]:
    """The entries, and whether the whole text was parsed. If not, git may see settings that are not listed."""
    entries, section, position = [], "", 0
    while match := _TOKEN.match(text, position):
        position = match.end()
        if match["section"]:
            section = match["section"].lower()
            if match["subsection"] is not None:
                section += "." + re.sub(r"\\(.)", r"\1", match["subsection"])
        elif match["name"]:
            value = "true" if match["value"] is None else _unquote(match["value"].strip(" \t"))
            entries.append((f"{section}.{match['name'].lower()}", value))
    return entries, position == len(text) and "\0" not in text


def render(entries: list[ConfigEntry]) -> str:
    lines = []
    for key, value in entries:
        section, _, rest = key.partition(".")
        subsection, _, name = rest.rpartition(".")
        lines.append(f"[{section} {_quote(subsection)}]" if subsection else f"[{section}]")
        lines.append(f"\t{name} = {_quote(value)}")
    return "".join(f"{line}\n" for line in lines)


def load(path: str, workspace: str | None = None, seen: list[str] | None = None) -> Iterator[ConfigEntry]:
    """A file's entries, with its includes expanded. `seen` collects every file, whether or not it exists.

    With a `workspace`, an `includeIf` is followed only if its `gitdir` condition matches. Without, all are.
    """
    seen = [] if seen is None else seen
    if path in seen or len(seen) >= _MAX_INCLUDES:
        return
    seen.append(path)
    for key, value in parse(read_text(path))[0]:
        if "\0" in value:
            continue
        condition = key[len("includeif.") : -len(".path")]
        if key == "include.path" or (key.startswith("includeif.") and _applies(condition, workspace)):
            yield from load(os.path.join(os.path.dirname(path), os.path.expanduser(value)), workspace, seen)
        else:
            yield key, value


def user_entries(
    environ: Mapping[str, str], home: str, workspace: str | None, seen: list[str] | None = None
) -> list[ConfigEntry]:
    """The user's global git settings, as they apply in `workspace`. See `load` for that and for `seen`."""
    defaults = [f"{environ.get('XDG_CONFIG_HOME') or home + '/.config'}/git/config", f"{home}/.gitconfig"]
    files = [environ["GIT_CONFIG_GLOBAL"]] if "GIT_CONFIG_GLOBAL" in environ else defaults
    return [entry for file in files for entry in load(file, workspace, seen)]


def matches_git_dir(condition: str, git_dir: str) -> bool:
    """Whether `condition` is a `gitdir` one that holds. Its `~` or `./` must have been expanded."""
    kind, _, pattern = condition.partition(":")
    pattern = ("" if pattern.startswith("/") else "**/") + pattern + ("**" if pattern.endswith("/") else "")
    if kind == "gitdir/i":
        return wildmatch(pattern.lower(), git_dir.lower())
    return kind == "gitdir" and wildmatch(pattern, git_dir)


def wildmatch(pattern: str, text: str) -> bool:
    """Match as git does: only a `**` that is a whole segment crosses slashes."""
    if max(len(pattern), len(text)) > _MAX_GLOB_LENGTH:
        return False
    # Where in `text` the parts so far can end. One regular expression for all of them could take exponential time.
    ends = {0}
    with suppress(re.error):
        for part in _GLOB_PART.finditer(pattern):
            if not (ends := _advance(part, text, ends)):
                break
        return len(text) in ends
    return False


def escape_glob(path: str) -> str:
    return re.sub(r"[\\*?[]", r"\\\g<0>", path).replace("\n", "?")


def _advance(part: re.Match[str], text: str, starts: set[int]) -> set[int]:
    if part["deep"]:
        later = range(min(starts) + 1, len(text) + 1)
        return starts | {end for end in later if part[0][-1] != "/" or text[end - 1] == "/"}
    if part[0][0] == "*":
        ends = set(starts)
        for index in range(min(starts), len(text)):
            if index in ends and text[index] != "/":
                ends.add(index + 1)
        return ends
    if part["members"]:
        members = re.sub(r"[^\w-]", lambda member: re.escape(member[0]), part["members"])
        one = f"(?!/)[{'^' if part['negated'] else ''}{members}]"
    elif part[0] == "?":
        one = "[^/]"
    else:
        return {start + 1 for start in starts if text.startswith(part[0][-1], start)}
    return {start + 1 for start in starts if re.match(one, text[start : start + 1])}


def _applies(condition: str, workspace: str | None) -> bool:
    kind, _, pattern = condition.partition(":")
    if workspace is None:
        return True
    return matches_git_dir(f"{kind}:{os.path.expanduser(pattern)}", f"{workspace}/.git")


def _unquote(value: str) -> str:
    return _QUOTING.sub(lambda m: _ESCAPES.get(m[1], m[1]) if m[1] else "", value)


def _quote(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'

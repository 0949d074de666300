"""Normalise URL paths and match globs against them, so that path traversal cannot bypass a path rule.

`/docs/../admin`, `/docs/%2e%2e/admin` and `/docs/..;/admin` all start with `/docs/`, and all reach `/admin`
on some server.
"""

import re
from urllib.parse import quote, unquote

from sandbox.util import regex

_ESCAPE = regex.lazy(r"%([0-9A-Fa-f]{2})")
_STRAY_PERCENT = regex.lazy("%(?![0-9A-Fa-f]{2})")
_UNRESERVED = regex.lazy(r"[A-Za-z0-9._~-]")
# A path that every server reads the same way: no escapes, dot segments, empty segments, `;` or backslashes.
_UNAMBIGUOUS = regex.lazy(r"(?:/[A-Za-z0-9_~@:=,+-][A-Za-z0-9._~@:=,+-]*)*/?")
_MAX_INTERPRETATIONS = 256


def normalise(path: str) -> str:
    """The normal form of RFC 3986 section 6.2.2: one spelling for each percent-escape, and no dot segments."""
    if _UNAMBIGUOUS.fullmatch(path):
        return path or "/"
    return _remove_dot_segments(_normalise_escapes(path))


def interpretations(path: str) -> tuple[str, ...]:
    """The normal form of `path`, then each other path that a server could take it for. Nothing if there are too many.

    Many servers route by the path as it is written. Others remove dot segments, decode escapes, even repeatedly,
    take a backslash for a slash, drop `;parameters`, cut the path at a decoded `?`, `#` or NUL, or merge slashes.
    With one server behind another, these can happen in any order.
    """
    if _UNAMBIGUOUS.fullmatch(path):
        return (normalise(path),)
    found = [path]
    for each in found:
        variants = (
            _remove_dot_segments(each),
            _ESCAPE.sub(_normalise_escape, each),
            unquote(each, errors="surrogateescape"),
            each.replace("\\", "/"),
            re.sub(r"[;\0][^/]*", "", each),
            re.split(r"[?#\0]", each, maxsplit=1)[0],
            re.sub("//+", "/", each),
        )
        found += (variant for variant in dict.fromkeys(variants) if variant not in found)
        if len(found) > _MAX_INTERPRETATIONS:
            return ()
    return tuple(dict.fromkeys((normalise(path), *map(_normalise_escapes, found))))


def matches(glob: str, path: str) -> bool:
    """Whether `glob` matches all of `path`. `*` stays in a segment, `**` crosses them, and `/a/**` matches `/a`.

    A regular expression could backtrack for a very long time on a hostile path (ReDoS). This instead keeps
    every offset at which the glob so far can end, and advances them together.
    """
    if glob.endswith("/**") and matches(glob[:-3], path):
        return True
    first, *rest = re.split(r"(\*\*+|\*)", glob)
    ends = [len(first)] if path.startswith(first) else []
    for stars, literal in zip(rest[::2], rest[1::2], strict=True):
        starts, ends, covered = ends, [], -1
        for start in starts:
            if start > covered:
                slash = path.find("/", start) if stars == "*" else -1
                covered = len(path) if slash < 0 else slash
                ends += [i + len(literal) for i in range(start, covered + 1) if path.startswith(literal, i)]
    return len(path) in ends


def _normalise_escapes(path: str) -> str:
    path = _STRAY_PERCENT.sub("%25", path)  # Or it could form a new escape with what is decoded after it.
    return _ESCAPE.sub(_normalise_escape, quote(path, safe="/%!$&'()*+,;=:@\\", errors="surrogateescape"))


def _normalise_escape(escape: re.Match[str]) -> str:
    character = chr(int(escape[1], 16))
    return character if _UNRESERVED.match(character) else escape[0].upper()


def _remove_dot_segments(path: str) -> str:
    kept: list[str] = []
    segments = path.split("/")[1:]
    for segment in segments:
        if segment == "..":
            del kept[-1:]
        elif segment != ".":
            kept.append(segment)
    if segments and segments[-1] in (".", ".."):
        kept.append("")
    return "/" + "/".join(kept)

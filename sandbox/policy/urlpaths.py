"""URL paths: their normal form, the ways in which a server may read them, and globs over them."""

import re
from urllib.parse import quote, unquote

_ESCAPE = re.compile(r"%([0-9A-Fa-f]{2})")
_UNRESERVED = re.compile(r"[A-Za-z0-9._~-]")
_PLAIN = re.compile(r"(?:/[A-Za-z0-9_~@:=,+-][A-Za-z0-9._~@:=,+-]*)*/?")


def normalise(path: str) -> str:
    """RFC 3986 section 6.2.2: one spelling for each escape, and no dot segments."""
    if _PLAIN.fullmatch(path):
        return path or "/"
    escaped = quote(path, safe="/%!$&'()*+,;=:@\\", errors="surrogateescape")
    return _without_dots(_ESCAPE.sub(_respell, escaped))


def readings(path: str) -> tuple[str, ...]:
    """The normal form, then what more lenient servers make of it.

    Some decode `%2F`, once or again, take a backslash for a slash, drop `;parameters` or merge slashes.
    A request must be acceptable however it is read.
    """
    found = [normalise(path)]
    if not _PLAIN.fullmatch(path):
        decoded = found[0]
        for _ in range(3):
            decoded = unquote(decoded, errors="surrogateescape")
            slashed = decoded.replace("\\", "/")
            for variant in (slashed, re.sub(r"[;\0][^/]*", "", slashed), re.split(r"[?#\0]", slashed)[0]):
                found += [normalise(variant), normalise(re.sub("//+", "/", variant))]
    return tuple(dict.fromkeys(found))


def matches(glob: str, path: str) -> bool:
    """`*` stays within a segment, `**` crosses them, and `/a/**` takes in `/a` itself.

    This follows all alternatives at once, since a hostile path could make a regular expression crawl.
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


def _respell(escape: re.Match[str]) -> str:
    character = chr(int(escape[1], 16))
    return character if _UNRESERVED.match(character) else escape[0].upper()


def _without_dots(path: str) -> str:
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

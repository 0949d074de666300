"""Takes the credentials out of registries' URLs: the user and password, the query, and tokens in the path."""

import re
from collections.abc import Callable

from sandbox.filesystem.package_tools import DATA

# These take the place of a token, and of a URL that cannot be read. So the tool fails, and uses no other registry.
LEFT_OUT, UNUSABLE_HOST = "credential-left-out", "unusable-settings.invalid"
_RULES = DATA["urls"]
# A scheme, or the start of a word that has none and is no path.
_START = r"(?:ssh)?(?<!file)://|(?<![^\s,|])(?![/~.]|file:|[^\s@]*://)"
# A password may hold any character, so this runs to the last `@` that a host's name follows.
_USERINFO = r"[^\s/:]*:(?!//|\d+[/,|])(?:(?!://)\S)*@(?=[\w.-]+\.[a-zA-Z]+(?:[:/\s,|]|$))|[^\s/]*@"
_QUERY = r"[?#](?:(?![,|](?:\w+://|direct\b|off\b))\S)*"
_URL = r"(?P<start>(?:[\w-]+=)?[\w+.-]+://)?(?P<host>[^/]*)(?P<path>.*)"
_HOST = r"(?P<name>[\w.-]+|\[[0-9a-fA-F:.]+\])(?::(?P<port>\d{1,5}))?"


def without_credentials(text: str, is_reference: Callable[[str], bool]) -> str:
    """`text` is one or more URLs, folders or names. A credential stays if it only names a variable of the sandbox."""

    def userinfo(found: re.Match[str]) -> str:
        user, colon, password = found[2][:-1].partition(":")
        is_login_name = found[1].endswith("ssh://") and not colon
        return found[0] if is_login_name or is_reference(password if colon else user) else found[1]

    def url(found: re.Match[str]) -> str:
        parts = re.fullmatch(_URL, found[0])
        if not parts or local_path(found[0]):
            return found[0]
        host = parts["host"].rpartition("@")[2]
        if not (
            re.fullmatch(_HOST, host) or is_reference(host) or (not parts["start"] and host.endswith("*"))
        ):
            return f"https://{UNUSABLE_HOST}/"
        names = [parts["host"], *parts["path"].split("/")[1:], ""]
        path = (
            name if is_reference(name) or _is_name(before, name, after) else LEFT_OUT
            for before, name, after in zip(names, names[1:], names[2:], strict=False)
        )
        return "/".join((f"{parts['start'] or ''}{parts['host']}", *path))

    text = re.sub(f"({_START})({_USERINFO})", userinfo, text)
    return re.sub(r"[^\s,|]+", url, re.sub(_QUERY, "", text))


def _is_name(before: str, name: str, after: str) -> bool:
    if name and (before in _RULES["token_follows"] or re.search(_RULES["token"], name)):
        return False
    words = re.split(_RULES["separator"], name)
    return after in _RULES["name_precedes"] or all(re.fullmatch(_RULES["word"], word) for word in words)


def local_path(word: str) -> str | None:
    """The path that a word names, if it is a `file:` URL or starts like a path."""
    found = re.fullmatch(r"(?:[\w-]+[=+])?(?:file:(?://(?:localhost)?)?(.+)|((?:~|\.\.?)?/.*))", word)
    return found and (found[1] or found[2])


def endpoints(text: str) -> list[tuple[str, int]]:
    """The host and port of each URL in `text`."""
    return [
        (found["name"].lower(), int(found["port"] or (80 if found[1] == "http" else 443)))
        for found in re.finditer(rf"(?:(\w+):)?//(?:[^\s/]*@)?{_HOST}", text)
    ]

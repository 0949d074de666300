"""Keep credentials out of an event: the values that the run knows, and whatever has the shape of one.

Redaction must not hide evidence, or change what a recorded policy means. So it depends on the field: names of hosts
and files lose less than free text does, and what we generate ourselves loses nothing.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from sandbox.audit import credentials
from sandbox.audit.credentials import Span
from sandbox.util import regex

MARK = "[secret]"
_NOT_RECORDED = "[not recorded]"
_UNREDACTED_FIELDS = frozenset(
    {
        "key",
        "node_key",
        "verdict",
        "protocol",
        "scheme",
        "purpose",
        "id",
        "sha256",
        "state",
        "access",
        "sequence",
    }
    | {"user", "machine", "workspace", "cwd", "backend", "version", "name", "forked_from", "grants"}
    | {"address", "process", "secrets", "unreplaced", "misused"}
)
# The scheme and the host with its port, without the userinfo, path, query or fragment.
_URL_ORIGIN = regex.lazy(r"^([^/]*//)(?:[^/?#]*@)?([^/?#]*).*", re.DOTALL)
_MAX_CACHED_LENGTH = 256
_NUMBERS = (int, float, type(None))


class Redactor:
    def __init__(self, values: Iterable[str] = ()) -> None:
        self._values: list[str] = []
        self._opaque: list[str] = []
        # Most fields of a request repeat those of the one before.
        self._cached = lru_cache(maxsize=1024)(self._string)
        self.add(values)

    def add(self, values: Iterable[str]) -> bool:
        """Redact these from every later event. Returns whether any is new."""
        new = set(filter(None, values))
        # In the name of a host, which can carry one too, it is in lower case.
        new |= {value.lower() for value in new if credentials.is_opaque(value)}
        if not (new := new.difference(self._values)):
            return False
        self._values = [*self._values, *new]
        self._opaque = list(filter(credentials.is_opaque, self._values))
        self._cached = lru_cache(maxsize=1024)(self._string)
        return True

    @property
    def beginnings(self) -> list[str]:
        """For `may_hold`. Each is at most a third of a value, so the proxy can have them."""
        return sorted({value[: min(4, len(value) // 3)].lower() for value in self._values})

    def event(self, type: str, fields: Mapping[str, object]) -> dict[str, object]:
        redacted = dict(fields)
        for key, value in fields.items():
            if key in _UNREDACTED_FIELDS or isinstance(value, _NUMBERS):
                continue
            is_short = isinstance(value, str) and len(value) <= _MAX_CACHED_LENGTH
            redacted[key] = (self._cached if is_short else self._field)(type, key, value)
        return redacted

    def _field(self, type: str, key: str, value: Any) -> object:
        if isinstance(value, dict):
            if key in ("policy", "network", "found"):
                return self._settings(value, ("network",) if key == "network" else ())
            if key == "labels":
                return self._labels(value)
        if key in ("command", "argv") and isinstance(value, list | tuple):
            return self._argv(value)
        return _each(value, lambda text: self._string(type, key, text))

    def _string(self, type: str, key: str, text: str) -> str:
        if key == "host":
            # The last two labels always stay, or a variable could hide where a request went.
            name, *domain = text.rsplit(".", 2)
            return ".".join([_without(self._opaque, name), *domain]) if len(domain) == 2 else text
        if (type, key) == ("network", "rule") or type == "policy":
            return self._rule(text)
        if key in ("changed", "quarantined") or (type in ("exec", "file") and key in ("path", "fix")):
            return _without_tokens(_without(self._opaque, text))
        if type == "network" and key == "path":
            return _without_tokens(_without(self._values, text))
        return self._text(text)

    def _text(self, text: str) -> str:
        """Both kinds are found in the text as it is, since a known value may be a word that a shape needs."""
        return _replace(text, [*_spans(self._values, text), *credentials.find(text)])

    def _argv(self, argv: Iterable[object]) -> list[str]:
        """As one text, since an option in one word says what the next is."""
        words = [str(word).replace("\0", "\ufffd") for word in argv]
        text = "\0".join(["", *words, ""])
        # The first names a file, unless it is a whole line of shell.
        file_end = len(words[0]) + 1 if words and " " not in words[0] else 0
        known = [span for span in _spans(self._values, text) if span[0] >= file_end]
        spans = [*known, *_spans(self._opaque, text[:file_end]), *credentials.find(text)]
        return _replace(text, spans).split("\0")[1:-1]

    def _rule(self, rule: str) -> str:
        host, slash, path = rule.partition("/")
        return host + slash + _without_tokens(_without(self._values, path))

    def _labels(self, labels: Mapping[str, object]) -> dict[str, object]:
        return {
            key: MARK if credentials.in_variable(key, str(value)) == [value] else _each(value, self._text)
            for key, value in labels.items()
        }

    def _settings(self, value: object, path: tuple[str, ...]) -> object:
        """Of a dumped policy. Variables, headers and URLs often hold tokens, so only names and origins are kept."""
        key = path[-1] if path else ""
        if path in (("network", "allow"), ("network", "deny")):
            return _each(value, self._rule)
        # A resumed run reads these back, and they hold only paths, hosts and names.
        if path[:1] in (("filesystem",), ("secrets",), ("optional",)) or path[:-1] == ("network",):
            return value
        if isinstance(value, dict):
            if path == ("audit", "labels"):
                return self._labels(value)
            if len(path) > 1 and key in ("set", "headers", "env") and path[:-1] != ("mcp",):
                return dict.fromkeys(value, _NOT_RECORDED)
            # The keys of `found` are dotted.
            return {
                name: self._settings(item, (*path, name) if path else tuple(name.split(".")))
                for name, item in value.items()
            }
        if isinstance(value, list | tuple):
            if key == "command":
                return self._argv(value)
            return [self._settings(item, (*path, "")) for item in value]
        if key.endswith("url") and isinstance(value, str):
            return _URL_ORIGIN.sub(r"\1\2", value)
        return _each(value, self._text)


def may_hold(beginnings: Iterable[str], fields: Mapping[str, object]) -> bool:
    """Whether an event may hold a value that starts so. The proxy leaves such an event to the launcher to write."""
    text = " ".join([value for value in fields.values() if isinstance(value, str)])
    text = f"{text} {unquote(text)}".lower() if "%" in text else text.lower()
    return any(map(text.__contains__, beginnings))


def _each(value: object, redact: Callable[[str], str]) -> object:
    if isinstance(value, dict):
        return {key: _each(item, redact) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_each(item, redact) for item in value]
    # A path or an error is written as its text.
    return value if isinstance(value, _NUMBERS) else redact(str(value))


def _without(values: list[str], text: str) -> str:
    return _replace(text, _spans(values, text))


def _spans(values: list[str], text: str) -> Iterator[Span]:
    decoded = unquote(text) if values and "%" in text else ""
    for value in values:
        if value in decoded:
            yield from (match.span() for match in re.finditer("".join(map(_plain_or_encoded, value)), text))
        if value in text:
            yield from (match.span() for match in re.finditer(re.escape(value), text))


def _plain_or_encoded(character: str) -> str:
    encoded = "".join(f"%{byte:02x}" for byte in character.encode(errors="replace"))
    return f"(?>(?i:{encoded})|{re.escape(character)})"


def _without_tokens(text: str) -> str:
    return _replace(text, credentials.tokens(text))


def _replace(text: str, spans: Iterable[Span]) -> str:
    pieces, done = [], 0
    for start, end in sorted(span for span in spans if span[0] < span[1]):
        if start >= done:
            pieces += [text[done:start], MARK]
        done = max(done, end)
    return "".join([*pieces, text[done:]])

"""Reads a server's error, by the patterns in errors.toml."""

import re
import time
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cache
from importlib.resources import files

# Other keys may echo the request, whose words say nothing of the error.
_MESSAGE_KEYS = ("message", "msg", "detail", "error", "detailed_explanation", "raw")
_CODE_KEYS = ("code", "error_code", "error_type", "type")
_OTHER_KEYS = ("param", "loc", "n_ctx", "retry_after")
_NESTING_KEYS = ("details", "metadata", "innererror", "misalignment")
_WAIT = re.compile(r"(?:try again|retry)[ _](?:in|after):? ((?:\d[\d.]* ?[a-z]* ?)+)", re.IGNORECASE)
_UNITS = {"ms": 0.001, "milli": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "": 1}
_MAX_LENGTH = 2000


@cache
def _patterns() -> dict[str, dict[str, re.Pattern[str]]]:
    tables = tomllib.loads(files(__package__).joinpath("errors.toml").read_text())
    return {
        table: {name: re.compile("|".join(each), re.IGNORECASE | re.MULTILINE) for name, each in rows.items()}
        for table, rows in tables.items()
    }


def _fields(value: object, key: str = "message") -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for name in (*_MESSAGE_KEYS, *_CODE_KEYS, *_OTHER_KEYS, *_NESTING_KEYS):
            yield from _fields(value.get(name), name)
    elif isinstance(value, list):
        for item in value[:20]:
            yield from _fields(item, key)
    elif value not in (None, "", "error"):
        yield key, " ".join(str(value)[:_MAX_LENGTH].split())


class ServerError(Exception):
    """An error as a server sent it. One from inside a stream has no `status` of its own."""

    def __init__(self, body: object, status: int | None = None, headers: Mapping[str, str] | None = None):
        fields = list(_fields(body))
        codes = list(dict.fromkeys(text for key, text in fields if key in _CODE_KEYS))
        self._text = "\n".join(f"{key} {text}" if key in _OTHER_KEYS[2:] else text for key, text in fields)
        if not headers and isinstance(body, Mapping) and isinstance(body.get("headers"), Mapping):
            headers = {name.lower(): str(value) for name, value in body["headers"].items()}
        self._headers, self.in_stream = headers or {}, status is None
        named = [code for code in codes if not code.isdecimal()]
        numbered = (int(code) for code in codes if re.fullmatch("[45][0-9][0-9]", code))
        self.status = status or next(numbered, None) or self._implied_status(named)
        self.code = ", ".join(named)[:200]
        self.detail = " ".join(dict.fromkeys(text for key, text in fields if key in _MESSAGE_KEYS))

    @staticmethod
    def _implied_status(codes: list[str]) -> int:
        if any("rate_limit" in code for code in codes):
            return 429
        return 400 if _patterns()["kinds"]["final"].search(" ".join(codes)) else 503

    def says(self, kind: str) -> bool:
        return bool(_patterns()["kinds"][kind].search(self._text))

    def number(self, name: str) -> int | None:
        match = _patterns()["numbers"][name].search(re.sub(r"(?<=\d),(?=\d{3}\b)", "", self._text))
        return int(next(filter(None, match.groups()))) if match else None

    def features(self) -> list[str]:
        return [name for name, pattern in _patterns()["features"].items() if pattern.search(self._text)]

    @property
    def is_overflow(self) -> bool:
        """A limit on tokens per minute may be worded in the same way."""
        return self.status != 429 and self.says("overflow")

    @property
    def is_transient(self) -> bool:
        if self.says("blocked") or self.says("quota") or self.is_overflow:
            return False
        if (advice := self._headers.get("x-should-retry")) in ("true", "false"):
            return advice == "true"
        return self.status in (408, 409, 429) or (self.status >= 500 and self.status != 501)

    @property
    def wait(self) -> float | None:
        """The seconds that the server asks for, in a header or in words."""
        for name, scale in (("retry-after-ms", 0.001), ("retry-after", 1)):
            if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", value := self._headers.get(name, "")):
                return float(value) * scale
        with suppress(ValueError, OverflowError):
            return max(0, parsedate_to_datetime(value).timestamp() - time.time())
        if match := _WAIT.search(self._text):
            amounts = re.findall(rf"(\d{{1,12}}(?:\.\d+)?) ?({'|'.join(_UNITS)})", match[1].lower())
            return sum(float(amount) * _UNITS[unit] for amount, unit in amounts) if amounts else None
        return None

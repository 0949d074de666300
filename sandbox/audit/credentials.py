"""Find credentials in text by their shape. `credentials.toml` has the names and the tokens' prefixes.

A sandbox chooses much of this text. So each search takes linear time, and what it finds is one word or one quoted
value: a planted `Bearer` or `?` cannot hide the rest of a command. NUL separates the words of an argv.
"""

import re
from collections.abc import Iterator
from functools import cached_property, lru_cache

from sandbox.util import facts

Span = tuple[int, int]

# Read now, since the proxy can open no file once it is confined.
_DATA = facts.load("audit/credentials.toml")
_NAMES = {key: tuple(words) for key, words in _DATA["names"].items()}
_NAME_PARTS = (*_NAMES["endings"], *_NAMES["words"], *_NAMES["qualified"])
_MAX_QUOTED = 256
_MIN_OPAQUE = 16

# The patterns are text, which `re` compiles on first use. Most runs need few of them.
_GAP = r"(?:[ \t]{1,8}|\0)"
# Not what ends a word in a shell, or starts a command in it.
_CHARACTER = r"""(?:[^\s\0'"`;&|<>()\\$]|\$(?![({]|IFS))"""
_WORD = rf"{_CHARACTER}{{1,4096}}+"
_SCHEME = r"(?i:bearer|basic|token|apikey|api-key|negotiate|ntlm|splunk|bot|key|oauth|ssws) {1,8}"
_NAMED = rf"""(?<![\w.-])([\w.-]++)(\\?["']?(?:=|[ ]=[ ]|:[ ]{{0,8}})|{_GAP})"""
_AFTER_SET = r"(?:config|configure)[ \0]set[ \0](?:[^\s\0]*:)?$"  # As in `npm config set NAME VALUE`.
_AFTER_DASH_C = r"(?:^|\0-[a-z]*c)\0$"  # Then a word of an argv is a line of shell.
_ONE_WORD = r"[^\s\0]{1,256}+\0"
_BEARER = rf"(?<![\w-])(?:[Bb]earer|BEARER|Basic){_GAP}([\w.~+/:=-]{{6,4096}}+)"
_NEXT_COOKIE = rf"; ?[\w.-]{{1,128}}=({_WORD})"
_USERINFO = r"""://((?:[^\s\0'"`;|<>\\/?#$&]|\$(?![({]|IFS)|&(?!&)){1,4096})@"""
_QUERY = (
    rf"(?:://(?:(?!\?){_CHARACTER}|\\)*+|(?<=[\w/])(?=\?[\w.%-]{{1,64}}=))"
    rf"(?:\?((?:{_CHARACTER}|\\?&(?!&))++))?"
)
_LINE_BREAKS = r"(?:\s|\\[nr])*+"
_PRIVATE_KEY = (
    rf"-----BEGIN [A-Z ]{{0,20}}PRIVATE KEY(?: BLOCK)?-----{_LINE_BREAKS}"
    rf"(?:(?:Proc-Type|DEK-Info): [\w,-]{{1,80}}+{_LINE_BREAKS}){{0,2}}"
    rf"((?:{_LINE_BREAKS}[A-Za-z0-9+/=]{{40,}}+)*+"
    rf"(?:(?:{_LINE_BREAKS}(?:[\w+/=]|-(?!----))++)(?:{_LINE_BREAKS}=[\w+/]{{4}})?(?={_LINE_BREAKS}-----END))?)"
)
# A path, though not an AWS key that starts with a slash; a URL; a variable; a switch.
_REFERENCE = (
    r"(?:\.{0,2}|~)/(?![A-Za-z0-9+/]{39}(?![\w./-]))|[a-z][a-z0-9+]{1,20}://|\$[A-Za-z_({]"
    r"|(?i:true|false|none|null)(?![\w-])"
)
_HOST = r"(?:(?:[a-z0-9-]{1,63}\.){1,8}[a-z]{2,12}|[0-9]{1,3}(?:\.[0-9]{1,3}){3}|localhost)(?::[0-9]{1,5})?(?:/.*)?"
_ARGUMENTS = r"""(?:\0[^\0]*+|'[^'\0]*+'|"[^"\0]*+"|\\\n|[^;&|\n])*+"""
_QUOTES = r"""'[^'\0]*+'|"[^"\0\\`(]*+"|(\0)|([\\#'"`]|<<)"""


@lru_cache(maxsize=1024)
def is_credential_name(name: str) -> bool:
    """Whether a variable, option, header or field of this name holds a credential."""
    if not _has_any(name.lower(), _NAME_PARTS):
        return False
    words = [word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    if words[-1] in _NAMES["harmless_last"]:
        return False
    return any(
        word.endswith(_NAMES["endings"])
        or word in _NAMES["words"]
        or (before and word in _NAMES["qualified"])
        for before, word in zip(["", *words], words, strict=False)
        if before not in _NAMES["harmless_before"]
    )


def in_variable(name: str, value: str) -> list[str]:
    """The credentials in a variable or a header. A host, a path or a command is none, whatever its name says."""
    value = value.strip()
    found = [part for start, end in find(value, queries=False) for part in value[start:end].splitlines()]
    if is_credential_name(name[-128:]):
        found += [value[scheme.end() :] if (scheme := re.match(_SCHEME, value)) else value]
    if "webhook" in name.lower():
        found += in_url(value)
    # A short word would also match ordinary text.
    return [
        each
        for each in found
        if len(each) >= (8 if each.isalpha() or each.isdigit() else 6)
        and not (re.match(_REFERENCE, each) or re.fullmatch(_HOST, each) or _is_command(each))
    ]


def in_url(url: str) -> list[str]:
    """For the URL of a service, whose path may have a key in it."""
    segments = url.partition("?")[0].split("/")[3:]
    return [each for each in segments if is_opaque(each) and len(each) >= 20 and re.search("[0-9]", each)]


def is_opaque(value: str) -> bool:
    """Whether it is too long and too plain to be the name of a host or a path."""
    return len(value) >= _MIN_OPAQUE and not _has_any(value, ("/", ".", " "))


def tokens(text: str) -> Iterator[Span]:
    """The tokens that have a well-known prefix."""
    for prefix in filter(text.__contains__, _DATA["tokens"]):
        start = re.escape(prefix)
        pattern = rf"{start}(?:(?<![A-Za-z0-9]{start})|(?<=%[0-9A-F]{{2}}{start})){_DATA['tokens'][prefix]}"
        yield from (match.span() for match in re.finditer(pattern, text))


def find(text: str, *, queries: bool = True) -> Iterator[Span]:
    """Where the credentials of every shape are. The spans are in no order, and may overlap."""
    lower, values = text.lower(), _Values(text)
    yield from tokens(text)
    if "PRIVATE KEY" in text:
        yield from (match.span(1) for match in re.finditer(_PRIVATE_KEY, text))
    if "://" in text and "@" in text:
        yield from _userinfo(text)
    if queries and "?" in text:
        yield from _query_values(text)
    if "bearer" in lower or "Basic" in text:
        # Not a word of a sentence, such as "Basic usage".
        words = (
            m
            for m in re.finditer(_BEARER, text)
            if not (m[1][1:].rstrip(".:").isalpha() and m[1][1:].islower())
        )
        yield from (m.span(1) for m in words if not (re.match(_REFERENCE, m[1]) or re.fullmatch(_HOST, m[1])))
    if _has_any(lower, _NAME_PARTS) and _has_any(text, ("=", ":", "-")):
        yield from _named_values(text, values)
    for program in filter(text.__contains__, _DATA["programs"]):
        yield from _program_options(text, program, values)


class _Values:
    """Finds where a value ends."""

    def __init__(self, text: str) -> None:
        self._text = text

    def at(self, start: int, *, is_argument: bool = False) -> Span:
        """With `is_argument`, no shell reads it: it lasts until the end of its word of an argv."""
        text = self._text
        end = text.find("\0", start, start + _MAX_QUOTED) if is_argument else -1
        if quote := re.compile(r"""\\?["']""").match(text, start):
            start, end = quote.end(), end if is_argument else self._quoted.get(start, -1)
        if re.compile(_REFERENCE).match(text, start):
            return start, start
        if 0 <= end - start <= _MAX_QUOTED and not _is_command(text[start:end]):
            return start, end
        word = re.compile(_WORD).match(text, start)
        return start, word.end() if word else start

    @cached_property
    def _quoted(self) -> dict[int, int]:
        """The closing quote for each opening one, as far as it is certain that a shell would pair them so."""
        pairs, is_certain = {}, True
        for match in re.finditer(_QUOTES, self._text):
            if match.lastindex:
                is_certain = bool(match[1])
            elif is_certain:
                pairs[match.start()] = match.end() - 1
        return pairs


def _named_values(text: str, values: _Values) -> Iterator[Span]:
    """`NAME=X`, `--name X`, `Header-Name: X` and `"name": "X"`."""
    end = 0
    for match in re.finditer(_NAMED, text):
        name, separator, start = match[1][-128:], match[2], match.end()
        is_option, is_header = name.startswith("-"), ":" in separator
        if start < end or not is_credential_name(name):
            continue
        before = text[max(0, match.start() - 200) : match.start()]
        if not (is_option or separator.strip(" \t\0") or re.search(_AFTER_SET, before)):
            continue
        if (
            is_header
            and separator[0] == ":"
            and not re.search("(?i)-|^(authorization|cookie|password|apikey)$", name)
        ):
            continue  # A sentence, such as "bad token: expired".
        if not separator.strip(" \t\0") and text.startswith("-", start):
            continue
        if scheme := re.compile(rf"""\\?["']?{_SCHEME}""").match(text, start):
            start = scheme.end() if is_header or "auth" in name.lower() else start
        is_word = before.endswith("\0") and separator in ("=", "\0")
        is_assignment = (
            is_word and not re.search(_AFTER_DASH_C, before) and re.compile(_ONE_WORD).match(text, start)
        )
        is_argument = bool(is_word and (is_option or is_assignment))
        start, end = values.at(start, is_argument=is_argument)
        yield start, end
        while name.lower().endswith("cookie") and (cookie := re.compile(_NEXT_COOKIE).match(text, end)):
            yield cookie.span(1)
            end = cookie.end()


def _program_options(text: str, program: str, values: _Values) -> Iterator[Span]:
    """Those between the program's name and the end of its command."""
    option = re.compile(r"(?<=[\s\0])" + _DATA["programs"][program].replace("_", _GAP))
    for command in re.finditer(rf"(?<![\w.-]){program}(?:dump|admin)?(?=[\s\0]){_ARGUMENTS}", text):
        end = 0
        for match in option.finditer(text, *command.span()):
            if match.end() >= end:
                start, end = values.at(match.end(), is_argument=text[match.start() - 1] == "\0")
                yield start, end
                if program == "sshpass":  # The later options are its command's.
                    break


def _userinfo(text: str) -> Iterator[Span]:
    for match in re.finditer(_USERINFO, text):
        user, colon, password = match[1].partition(":")
        is_web = text.endswith(("http", "https"), 0, match.start())
        if len(user) >= _MIN_OPAQUE or (is_web and not password and not user.startswith("$")):
            yield match.start(1), match.start(1) + len(user)
        if not re.fullmatch(r"\$\w+", password):
            yield match.start(1) + len(user + colon), match.end(1)


def _query_values(text: str) -> Iterator[Span]:
    """The names stay. So does a later part with no value, since a shell may take it for a command."""
    for match in (match for match in re.finditer(_QUERY, text) if match[1]):
        for part in re.compile(r"([^&=\\]*+=)?([^&\\]*+)").finditer(text, *match.span(1)):
            if (part[1] or part.start() == match.start(1)) and not part[2].startswith("$"):
                yield part.span(2)


def _is_command(value: str) -> bool:
    """Whether a value may be a command line, and not a password or a passphrase."""
    return bool(
        re.search(r"\$[({]|\$IFS|`", value)
        or (re.search(r"\s", value) and re.search(r"[;&|<>$/.\n]|\s-", value))
    )


def _has_any(text: str, parts: tuple[str, ...]) -> bool:
    return any(map(text.__contains__, parts))

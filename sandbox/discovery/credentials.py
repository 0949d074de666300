"""Takes the credentials out of a program's settings file, and leaves the rest of its text as it is.

They are recognised by the names of their keys and by their looks, so this is a guess.
"""

import json
import re
from collections.abc import Iterator, Mapping

from sandbox.filesystem import program_formats
from sandbox.filesystem.program_formats import Tree
from sandbox.filesystem.registry_urls import LEFT_OUT

_PASSWORD = r"(?:token|secret|passw(?:or)?d|passphrase|[-_](?:pass|pwd|pat))"
_NAME = rf"(?:{_PASSWORD}|key|auth|authorization|credentials?|cookie|headers|webhook(?:_url)?)"
# Under a name that may hold other things too, such as `keyring`.
_WORDS = r"[a-z]{1,11}(?:[-_/][a-z]{1,10})?"
_HARMLESS = r"""(?x)
    [A-Z][A-Z0-9]{0,15} (?:_[A-Z0-9]{1,15})+    # A variable's name,
    | (?:\w+\ )? \$\{?\w+\}?                    # a reference to one,
    | [~/][\w./\ -]*/[\w.\ -]*                  # a path,
    | \d{0,5} | true                            # or a small number, a switch or nothing.
"""
# In each, the first group stays.
_SHAPES = (
    r"()\b(?:gh[pousr]_|github_pat_|glpat-|xox[abps]-|sk-|AIza)[\w-]{16,}",
    r"""(://[^\s/@:"']*:)[^\s/@"'$][^\s/@"']*(?=@)""",
    rf"(?i)([?&][\w-]*{_NAME}=)[\w%.~+-]{{4,}}",
    r"""(\s(?:-u|--user)[ =]["']?[\w.@-]+:)[^\s"'$\\][^\s"'\\]*""",
    r"(hooks\.slack\.com/|/api/webhooks/)[\w/-]+",
    rf"""(?i)((?<=[\s"'])[\w-]*{_PASSWORD}=)[\w.~+/=-]{{4,}}""",
    r"(\bBearer )[\w.~+/=-]{16,}",
    rf"""(?im)^([^#\n]{{0,200}}#[^\n]{{0,200}}?{_NAME}["']?\s*[=:]\s*["']?)[\w.~+/=-]{{16,}}""",
)
_MIN_LENGTH = 16  # A shorter value is replaced only after its key, since it may be part of other text.


def without_credentials(path: str, content: bytes, known: Mapping[str, str]) -> tuple[bytes, list[str]]:
    """`known` has what replaces each value that is known to be a credential. Also returns the keys of the others."""
    text = content.decode("utf-8-sig")
    found = list(_credentials(program_formats.parse(path, content), known))
    for key, value in sorted(found, key=lambda each: len(each[1]), reverse=True):
        spellings = (value, json.dumps(value)[1:-1], json.dumps(value)[1:-1].replace("/", "\\/"))
        start = rf"""{re.escape(key[-1])}["']?\s*[=:,]\s*\[?(?:-\s+)?["']?""" * (len(value) < _MIN_LENGTH)
        pattern = f"({start})(?:{'|'.join(map(re.escape, spellings))})"
        text = re.sub(pattern, rf"\g<1>{known.get(value, LEFT_OUT)}", text)
    for value in (value for value in known if len(value) >= _MIN_LENGTH):
        text = text.replace(value, known[value])
    for shape in _SHAPES:
        text = re.sub(
            shape, lambda found: found[0] if _ends_in(found[0], known) else found[1] + LEFT_OUT, text
        )
    remaining = list(program_formats.leaves(program_formats.parse(path, text.encode())))
    if missed := set(found).intersection(remaining):
        raise ValueError(
            f"the credential in {'.'.join(min(missed)[0])} is spelt in a way that cannot be replaced"
        )
    return text.encode(), [".".join(key) for key, value in remaining if LEFT_OUT in value]


def _credentials(tree: Tree, known: Mapping[str, str]) -> Iterator[tuple[tuple[str, ...], str]]:
    for key, value in program_formats.leaves(tree):
        is_in_credentials = len(key) > 1 and re.search(r"(?i)(?:headers|api.?key)$", key[-2])
        is_named = is_in_credentials or re.search(f"(?i){_NAME}$", key[-1])
        may_be_word = not (key[-1].isupper() or re.search(f"(?i){_PASSWORD}$", key[-1]))
        is_harmless = re.fullmatch(_HARMLESS, value) or (may_be_word and re.fullmatch(_WORDS, value))
        if is_named and value != LEFT_OUT and (value in known or not is_harmless):
            yield key, value


def _ends_in(text: str, known: Mapping[str, str]) -> bool:
    return text.endswith(tuple(known.values()))

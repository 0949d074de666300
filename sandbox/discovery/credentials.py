"""Takes the credentials out of a program's settings file, and leaves the rest of its text as it is.

They are recognised by the names of their keys and by their looks, so this is a guess.
"""

import json
import re
from collections.abc import Iterator, Mapping

from sandbox.filesystem import program_formats
from sandbox.filesystem.program_formats import Tree
from sandbox.filesystem.registry_urls import LEFT_OUT

_NAME = (
    r"(?:key|token|secret|passw(?:or)?d|passphrase|auth|authorization|credentials?|cookie|[-_]pat|headers)"
)
_HARMLESS = r"""(?x)
    [A-Z][A-Z0-9]{0,15} (?:_[A-Z0-9]{1,15})+    # A variable's name,
    | (?:\w+\ )? \$\{?\w+\}?                    # a reference to one,
    | [~/][\w./\ -]*/[\w.\ -]*                  # a path,
    | [a-z]{1,11} (?:[-_/][a-z]{1,10})?         # or a word or two, such as `keyring`.
"""
# In each, the first group stays.
_SHAPES = (
    r"()\b(?:gh[pousr]_|github_pat_|glpat-|xox[abps]-|sk-|AIza)[\w-]{16,}",
    r"""(://[^\s/@:"']*:)[^\s/@"'$][^\s/@"']*(?=@)""",
    rf"(?i)([?&][\w-]*{_NAME}=)[\w%.~+-]{{8,}}",
    r"(\bBearer )[\w.~+/=-]{16,}",
    rf"""(?im)^([^#\n]{{0,200}}#[^\n]{{0,200}}?{_NAME}["']?\s*[=:]\s*["']?)[\w.~+/=-]{{16,}}""",
)
_MIN_LENGTH = 8  # A shorter value would match other text.


def without_credentials(path: str, content: bytes, known: Mapping[str, str]) -> tuple[bytes, list[str]]:
    """`known` has what replaces each value that is known to be a credential. Also returns the keys of the others."""
    text, tree = content.decode("utf-8-sig"), program_formats.parse(path, content)
    guessed = list(_by_name(tree))
    replacements = {
        value: known.get(value, LEFT_OUT) for value in (*guessed, *known) if len(value) >= _MIN_LENGTH
    }
    for value in sorted(replacements, key=len, reverse=True):
        for spelling in (value, json.dumps(value)[1:-1], json.dumps(value)[1:-1].replace("/", "\\/")):
            text = text.replace(spelling, replacements[value])
    for shape in _SHAPES:
        text = re.sub(
            shape, lambda found: found[0] if _ends_in(found[0], known) else found[1] + LEFT_OUT, text
        )
    remaining = list(program_formats.leaves(program_formats.parse(path, text.encode())))
    if key := next((key for key, value in remaining if any(each in value for each in replacements)), None):
        raise ValueError(f"the credential in {'.'.join(key)} is spelt in a way that cannot be replaced")
    return text.encode(), [".".join(key) for key, value in remaining if LEFT_OUT in value]


def _by_name(tree: Tree) -> Iterator[str]:
    for key, value in program_formats.leaves(tree):
        is_in_credentials = len(key) > 1 and re.search(r"(?i)(?:headers|api.?key)$", key[-2])
        if (is_in_credentials or re.search(f"(?i){_NAME}$", key[-1])) and not re.fullmatch(_HARMLESS, value):
            yield value


def _ends_in(text: str, known: Mapping[str, str]) -> bool:
    return text.endswith(tuple(known.values()))

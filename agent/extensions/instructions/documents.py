"""Parses Markdown with front matter, the format of rules, commands, skills and subagents.

Front matter is YAML, but much of what people write there is not valid, so that is read one field at a time.
"""

import re
import textwrap
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import yaml

from sandbox.util.errors import PolicyError

from ...permissions.rules import PermissionRule, split_list
from ..hooks import claude_hooks
from .omissions import Omissions

MAX_BYTES = 256 << 10
UNSUPPORTED = "front matter that is not supported, and does nothing"
_FRONT_MATTER = re.compile(r"\s*---[^\S\n]*\n(.*?)^---[^\S\n]*$(.*)", re.DOTALL | re.MULTILINE)
_MISPLACED = re.compile(r"\s*(?:[^\n`]*\n){0,5}?[^\S\n]*---[^\S\n]*\n((?:.+\n?)*)")
_FIELD = re.compile(r"""\s*["']?(\w(?:[\w -]{0,60}\w)?)["']?\s*:(.*)""")
_EXAMPLE = re.compile(r"<example>[ \t]*\n(?:(?!</?example>).)*^[ \t]*</example>", re.DOTALL | re.MULTILINE)
# A file is refused if it is not certain what it sets one of these to.
_RESTRICTIONS = frozenset(
    {"tools", "disallowedtools", "permissionmode", "maxturns", "isolation", "hooks"}
    | {"disablemodelinvocation", "userinvocable"}
)
_PROSE = ("description", "whentouse", "argumenthint")
_ENDS_PROSE = (*_PROSE, "name", "model", "color", "allowedtools", "arguments", "paths", "skills", "shell")
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


@dataclass(frozen=True)
class Document:
    """The methods take a field's name in any spelling, and raise ValueError for a value of the wrong kind."""

    path: str
    fields: dict[str, tuple[str, Any]]  # By `_key`: the name as it was written, and the value.
    body: str

    def get(self, field: str) -> Any:
        return self.fields.get(_key(field), (field, None))[1]

    def text(self, field: str) -> str:
        """The value on one line. YAML takes `[a hint]` for a list."""
        value = self.get(field)
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            value = f"[{', '.join(value)}]" if value else ""
        if isinstance(value, list | dict) and _restricts(field, value):
            raise ValueError(f"its {field} is not text")
        return " ".join(value.split()) if isinstance(value, str) else ""

    def flag(self, field: str, default: bool) -> bool:
        if (value := _BOOLEANS.get(self.text(field).lower() or str(default).lower())) is None:
            raise ValueError(f"its {field} is neither true nor false")
        return value

    def items(self, field: str) -> list[str]:
        """A list, or a text as a list of one."""
        value = self.get(field) or []
        values = [value] if isinstance(value, str) else value
        if not isinstance(values, list) or not all(isinstance(item, str) for item in values):
            raise ValueError(f"its {field} is not a list of names")
        return values

    def words(self, field: str) -> list[str]:
        return [word for item in self.items(field) for word in split_list(item)]

    def rules(self, field: str) -> tuple[PermissionRule, ...]:
        try:
            return tuple(PermissionRule.parse(word, "/") for word in self.words(field))
        except PolicyError as error:
            raise ValueError(f"its {field} has a {error}") from None

    def check_restrictions(self) -> None:
        """A file must not be used without a restriction that it has, and that is not supported."""
        if self.text("isolation").lower() not in ("", "none", "false"):
            raise ValueError("it cannot be given a worktree of its own (isolation)")
        if self.text("permissionMode").lower() == "dontask":
            raise ValueError("permissionMode: dontAsk is not supported")
        hooks = self.get("hooks") or {}
        if not isinstance(hooks, dict) or any(map(claude_hooks.can_block, hooks)):
            raise ValueError("hooks in front matter are not run, and one of its hooks can block")

    def report_unsupported(self, supported: Collection[str], omissions: Omissions) -> None:
        keys = {_key(field) for field in supported}
        for key, (name, value) in self.fields.items():
            if key not in keys and value and (key, value) != ("model", "inherit"):
                omissions.add(UNSUPPORTED, self.path, name)


def parse(path: str, content: bytes) -> Document:
    """Raises ValueError."""
    if len(content) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 10} KiB")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError("it is not UTF-8 text")
    return parse_text(path, re.sub(r"\r\n?", "\n", text))


def parse_text(path: str, text: str) -> Document:
    if not (match := _FRONT_MATTER.match(text)):
        if (block := _MISPLACED.match(text.lstrip())) and _restrictions_in(block[1].split("\n")):
            raise ValueError("its front matter is not at the start, between two lines of ---")
        return Document(path, {}, text.strip())
    # No line of an example sets a field, whatever it looks like.
    front = _EXAMPLE.sub(lambda example: " ".join(example[0].split()), textwrap.dedent(match[1]))
    # YAML would cut such a description at a `#`, if it could read it at all.
    has_colon = re.search(r"(?im)^description *: *[^\s'\"|>].*: ", front)
    pairs = (not has_colon and _yaml_pairs(front)) or _lenient_pairs(front)
    if not pairs and re.search(r"(?m)^[^#\s]", front):  # Text between two horizontal rules.
        return Document(path, {}, text.strip())
    fields: dict[str, tuple[str, Any]] = {}
    for name, value in pairs:
        if (earlier := fields.get(_key(name))) and _restricts(*earlier):
            if _restricts(name, value):
                raise ValueError(f"it sets {name} twice")
        elif not earlier or _restricts(name, value):
            fields[_key(name)] = name, value
    unindented = [line for line in front.split("\n") if not line[:1].isspace()]
    if lost := [name for name in _restrictions_in(unindented) if _key(name) not in fields]:
        raise ValueError(f"its {lost[0]} line is inside another field")
    return Document(path, fields, match[2].strip())


def _key(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def _restricts(name: str, value: object) -> bool:
    """`Context:` and `Agent:` also start lines of prose."""
    forks = _key(name) == "context" and isinstance(value, str) and re.match(r"""(?i)[\s"']*fork\b""", value)
    return _key(name) in _RESTRICTIONS or name == "agent" or bool(forks)


def _restrictions_in(lines: list[str]) -> list[str]:
    return [field[1] for field in map(_FIELD.match, lines) if field and _restricts(field[1], field[2])]


def _yaml_pairs(front: str) -> list[tuple[str, Any]] | None:
    """A table's names and values, with any repeats. It is None for all else."""
    try:
        # BaseLoader builds only strings, lists and dicts, so a YAML tag cannot run code.
        loader = yaml.BaseLoader(front)
        pairs = loader.construct_pairs(loader.get_single_node(), deep=True)
    except (yaml.YAMLError, AttributeError, RecursionError, ValueError):
        return None
    return pairs if all(isinstance(name, str) for name, _ in pairs) else None


def _lenient_pairs(front: str) -> list[tuple[str, Any]]:
    """Each unindented `name:` starts a field, but after an unindented line of prose only a known name does."""
    chunks: list[tuple[str, list[str]]] = [("", [])]
    in_prose = False
    for line in front.split("\n"):
        field = None if line[:1].isspace() else _FIELD.match(line)
        if field and (not in_prose or _key(field[1]) in _ENDS_PROSE or _restricts(field[1], field[2])):
            chunks.append((field[1], [field[2].strip()]))
            in_prose = False
        elif not line.startswith("#"):
            chunks[-1][1].append(line)
            in_prose |= _key(chunks[-1][0]) in _PROSE and bool(line[:1].strip())
    if stray := _restrictions_in(chunks[0][1]):
        raise ValueError(f"its {stray[0]} line is indented unlike the others")
    return [(name, _lenient_value(name, lines)) for name, lines in chunks[1:]]


def _lenient_value(name: str, lines: list[str]) -> Any:
    text = "\n".join(lines)
    is_plain_prose = _key(name) in _PROSE and not text.lstrip().startswith(tuple("\"'|>"))
    pairs = None if is_plain_prose else _yaml_pairs("value: " + text.replace("\t", "  "))
    if pairs and len(pairs) == 1:
        return pairs[0][1]
    if stray := _restrictions_in(lines[1:]):
        raise ValueError(f"its {stray[0]} line is inside another field")
    # An alias of YAML's would pass for a wildcard, and more lines of prose for the names of tools.
    if _key(name) in _RESTRICTIONS and re.search(r"\*\w|\n", text.strip()):
        raise ValueError(f"its {name} is not valid YAML")
    if _key(name) not in _PROSE and not lines[0] and (items := re.findall(r"(?m)^[ \t]*- +(.*\S)", text)):
        return [item.strip("\"'") for item in items]
    return re.sub(r"\A[|>][-+]?\n", "", text).strip()

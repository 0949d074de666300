"""What skills and subagents have in common: a set of named files, which a tool lists to the model."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from itertools import accumulate
from typing import Protocol

from ...core.tool import ToolError
from ...permissions.rules import PermissionRule, equivalent_names
from . import documents
from .documents import Document
from .omissions import Omissions
from .sources import SourceFile

MAX_NAME_LENGTH = 128
_MAX_LISTING = 32 << 10
_DESCRIPTION_LENGTHS = (1536, 1024, 512, 256, 160, 100, 60, 0)


class Described(Protocol):
    @property
    def description(self) -> str: ...


class Catalogue[T: Described]:
    def __init__(self, noun: str, omissions: Omissions) -> None:
        self.entries: dict[str, T] = {}
        self.aliases: dict[str, str] = {}
        # A file that cannot be used keeps its name, so that a less restricted one does not stand in for it.
        self.unusable: dict[str, str] = {}
        self._noun, self._omissions = noun, omissions
        self._files: dict[str, SourceFile] = {}

    def add(
        self, file: SourceFile, default_name: str, build: Callable[[Document], T], *, named: bool
    ) -> str | None:
        """Returns its name, or None if an earlier file has that. With `named`, front matter may give the name."""
        name, document, problem = default_name, None, ""
        try:
            document = documents.parse(file.path, file.content)
            name = (named and document.text("name")[:64]) or name
        except ValueError as error:
            problem = str(error)
            if named and (line := re.search(rb"(?m)^name: *[\"']?([\w.-]{1,64})", file.content)):
                name = line[1].decode()
        if (first := self._files.setdefault(name, file)) is not file:
            if first.content != file.content:
                self._omissions.skip(file.path, f"another {self._noun} has its name")
            return None
        try:
            if not name or not name.isprintable() or len(name) > MAX_NAME_LENGTH:
                raise ValueError("its name is empty, too long or not printable")
            if document:
                document.check_restrictions()
                self.entries[name] = build(document)
        except ValueError as error:
            problem = str(error)
        if problem:
            self.unusable[name] = f"{file.path} cannot be used, as {problem}"
            self._omissions.skip(file.path, problem)
        return name

    def __contains__(self, name: str) -> bool:
        return name in self.entries or name in self.unusable or name in self.aliases

    def resolve(self, name: str) -> str:
        """The entry's own name, given that or an alias. Raises ToolError if it is unusable."""
        if (name := self.aliases.get(name, name)) in self.unusable:
            raise ToolError(self.unusable[name])
        return name

    def spellings(self, name: str, arguments: str = "") -> tuple[str, ...]:
        """A restriction for one of an entry's names covers them all."""
        names = [name, *(alias for alias, target in self.aliases.items() if target == name)]
        return *names, *map(str.lower, names), *(f"{each} {arguments}" for each in names if arguments)

    def listing(self, offered: Mapping[str, T], context_window: int) -> str:
        """A line for each entry, in about a sixteenth of the context. Descriptions are cut before names are."""
        room, names = min(max(context_window // 4, 1000), _MAX_LISTING), sorted(offered)
        for length in _DESCRIPTION_LENGTHS:
            lines = [f"\n- {name}: {offered[name].description[:length]}".rstrip(": ") for name in names]
            if sum(map(len, lines)) <= room:
                break
        kept = lines[: sum(end <= room for end in accumulate(map(len, lines)))]
        how = f"cut to {length:,} characters" if length else "left out"
        for name in names[: len(kept)]:
            if len(offered[name].description) > length:
                self._omissions.add(f"descriptions {how}, to save context", name, self._noun)
        for name in names[len(kept) :]:
            self._omissions.add(
                "usable by name but not listed to the model, to save context", name, self._noun
            )
        more = len(names) - len(kept)
        return "".join(kept) + f"\n... and {more} more: give a keyword as the name to search them" * bool(
            more
        )

    def no_such(self, name: str, offered: Mapping[str, T]) -> ToolError:
        word = name[:MAX_NAME_LENGTH].lower()
        found = [each for each, entry in offered.items() if word in f"{each} {entry.description}".lower()]
        close = list(dict.fromkeys([*get_close_matches(word, offered), *found])) or sorted(offered)
        lines = "".join(f"\n- {each}: {offered[each].description[:160]}" for each in close[:20])
        return ToolError(f"there is no such {self._noun}. The nearest are:{lines}")


def disallows(rules: Iterable[PermissionRule], tool: str) -> bool:
    """A rule with a specifier disallows the whole tool."""
    return any(rule.matches_tool(name) for rule in rules for name in equivalent_names(tool))


def report_partial(path: str, rules: Sequence[PermissionRule], omissions: Omissions) -> None:
    for rule in rules:
        if rule.specifier:
            omissions.add(
                "these rules cannot be applied in part, so they take the tool away", path, rule.text
            )

"""One permission rule, in Claude Code's syntax: `Tool` or `Tool(specifier)`."""

import os
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

from wcmatch import glob

from sandbox.policy import anchors, hostnames
from sandbox.policy.agent_tables import rule_glob, split_rule
from sandbox.policy.rules import Rule as HostRule
from sandbox.policy.rules import parse_rule
from sandbox.util import paths
from sandbox.util.errors import PolicyError

READERS = ("Read", "Glob", "Grep")
EDITORS = ("Edit", "Write", "ApplyPatch")
JOBS = ("BashOutput", "KillShell")
BUILT_IN = ("Bash", *JOBS, *READERS, *EDITORS, "WebFetch", "WebSearch")
# Claude Code's other names for the same things.
OTHER_NAMES = {"Agent": ("Task",), "BashOutput": ("TaskOutput",), "KillShell": ("KillBash", "TaskStop")}
_ALIASES = {other.lower(): name for name in OTHER_NAMES for other in OTHER_NAMES[name]} | {
    "multiedit": "Edit"
}
_NAMES = {name.lower(): name for name in BUILT_IN} | _ALIASES
_GLOB_FLAGS = glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE


def tool_name(name: str) -> str:
    return _NAMES.get(name.lower(), name)


def spellings(tool: str) -> tuple[str, ...]:
    """An MCP tool with a dot or the like in its name ends with a hash here, and in Claude Code it does not."""
    return tool, *re.findall(r"\A(mcp__.+)_[0-9a-f]{6}\Z", tool)


def equivalent_names(tool: str) -> tuple[str, ...]:
    """The names by which a denial or a hook matches a tool. Rules written for Claude Code never name ApplyPatch."""
    return (tool, "Edit", "Write") if tool == "ApplyPatch" else spellings(tool)


@dataclass(frozen=True)
class PermissionRule:
    text: str
    tool: str
    specifier: str | None
    workspace: str

    @classmethod
    def parse(cls, text: str, workspace: str) -> "PermissionRule":
        try:
            tool, specifier = split_rule(text)
            rule = cls(text.strip(), tool_name(tool), specifier, workspace)
            if specifier and rule.tool == "WebFetch":
                _ = rule.domain
            if specifier and rule.tool == "WebSearch":
                raise ValueError(f"bad rule {text!r}: WebSearch takes no specifier")
        except ValueError as error:
            raise PolicyError(str(error)) from None
        return rule

    def matches_tool(self, tool: str) -> bool:
        """`mcp__server` stands for all of a server's tools, and `*` is a wildcard."""
        if self.tool.startswith("mcp__") and tool.startswith(self.tool + "__"):
            return True
        return fnmatchcase(tool.lower(), self.tool.lower())

    def matches_text(self, text: str) -> bool:
        """Match a command, or another tool's subject. `*` is any text, and a final ` *` is optional."""
        pattern = re.sub(r"\s+", " ", re.sub(r":\*$", " *", self.specifier or "*"))
        return _wildcard_match(pattern, text) or (
            pattern.endswith(" *") and _wildcard_match(pattern[:-2], text)
        )

    def matches_path(self, path: str) -> bool:
        """As in .gitignore, a pattern that matches a folder matches everything in it."""
        return bool(self._path_matcher.match(path))

    @cached_property
    def domain(self) -> HostRule:
        kind, _, host = (self.specifier or "domain:*").partition(":")
        rule = parse_rule(host) if kind.strip().lower() == "domain" else None
        if not rule or not rule.all_traffic or rule.is_range:
            raise ValueError(f"bad rule {self.text!r}: write WebFetch(domain:example.com)")
        return rule

    def matches_host(self, host: str, port: int | None, *, denying: bool) -> bool:
        everything = denying and self.domain.host == "*"
        return (everything or self.domain.matches_host(host)) and self.domain.port in (None, port)

    def network_rule(self, host: str, port: int | None) -> str:
        """The proxy's allow rule for one fetch.

        A wildcard stays a wildcard, since the proxy lets only an exact name reach a private address (SSRF).
        """
        return hostnames.join_authority(self.domain.host if self.domain.wildcard else host, port)

    @property
    def sandbox_glob(self) -> str:
        """The path as `filesystem.hide` and `filesystem.protect` spell it."""
        return rule_glob(self.specifier)

    @property
    def looks_absolute(self) -> bool:
        """Whether the author probably meant an absolute path, although one leading slash is the workspace."""
        pattern = self.specifier or ""
        if self.tool not in (*READERS, *EDITORS) or not re.match(r"/[^/]", pattern):
            return False
        first = pattern.split("/")[1]
        known = os.path.lexists(f"/{first}") or first in ("Users", "home")
        return known and not os.path.lexists(os.path.join(self.workspace, first))

    @cached_property
    def _path_matcher(self) -> glob.WcMatcher[str]:
        anchor, pattern = anchors.split(self.sandbox_glob)
        base = anchor or self.workspace
        if pattern == "~" or pattern.startswith("~/"):
            pattern, base = pattern[2:], str(paths.home())
        elif pattern.startswith("/"):
            pattern, base = pattern[1:], "/"
        # A name such as `[id]` is matched both as a glob and literally.
        patterns = {
            os.path.normpath(os.path.join(glob.escape(start), rest)).removesuffix("/**")
            for start in (base, os.path.realpath(base))
            for rest in (pattern, glob.escape(pattern))
        }
        return glob.compile(
            [pattern + tail for pattern in patterns for tail in ("", "/**")], flags=_GLOB_FLAGS
        )


def _wildcard_match(pattern: str, text: str) -> bool:
    return fnmatchcase(text, re.sub(r"[\[?]", r"[\g<0>]", pattern))


def split_list(text: str) -> list[str]:
    """Split a flag's value into rules, at commas and spaces that are outside parentheses."""
    rules, depth = [""], 0
    for character in text:
        depth += (character == "(") - (character == ")")
        if depth <= 0 and (character == "," or character.isspace()):
            rules.append("")
        else:
            rules[-1] += character
    return [rule for rule in rules if rule]

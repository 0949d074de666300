"""One permission rule, in Claude Code's syntax: `Tool` or `Tool(specifier)`."""

import os
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

from wcmatch import glob

from sandbox.policy import hostnames
from sandbox.policy.agent_tables import split_rule
from sandbox.policy.rules import Rule as HostRule
from sandbox.policy.rules import parse_rule
from sandbox.util import paths
from sandbox.util.errors import PolicyError

READERS = ("Read", "Glob", "Grep")
EDITORS = ("Edit", "Write", "ApplyPatch")
JOBS = ("BashOutput", "KillShell")
BUILT_IN = ("Bash", *JOBS, *READERS, *EDITORS, "WebFetch", "WebSearch")
# Claude Code's other names for the same things.
_ALIASES = {"multiedit": "Edit", "task": "Agent", "killbash": "KillShell"}
_NAMES = {name.lower(): name for name in BUILT_IN} | _ALIASES
_GLOB = glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE


def tool_name(written: str) -> str:
    return _NAMES.get(written.lower(), written)


def stands_for(tool: str) -> tuple[str, ...]:
    """The names under which a tool is denied or hooked. Rules written for Claude Code know no ApplyPatch."""
    return (tool, "Edit", "Write") if tool == "ApplyPatch" else (tool,)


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

    def names(self, tool: str) -> bool:
        """`mcp__server` stands for all of a server's tools, and `*` is a wildcard."""
        if self.tool.startswith("mcp__") and tool.startswith(self.tool + "__"):
            return True
        return fnmatchcase(tool.lower(), self.tool.lower())

    def matches_text(self, text: str) -> bool:
        """Whether a command, or another tool's subject, fits. `*` is any text; a final ` *` may be nothing."""
        pattern = re.sub(r"\s+", " ", re.sub(r":\*$", " *", self.specifier or "*"))
        return _fits(pattern, text) or (pattern.endswith(" *") and _fits(pattern[:-2], text))

    def matches_path(self, path: str) -> bool:
        """As in .gitignore, what matches a folder matches all that is in it."""
        return bool(self._paths.match(path))

    @cached_property
    def domain(self) -> HostRule:
        kind, _, host = (self.specifier or "domain:*").partition(":")
        rule = parse_rule(host) if kind.strip().lower() == "domain" else None
        if not rule or not rule.whole:
            raise ValueError(f"bad rule {self.text!r}: write WebFetch(domain:example.com)")
        return rule

    def matches_host(self, host: str, port: int | None, *, denying: bool) -> bool:
        everything = denying and self.domain.host == "*"
        return (everything or self.domain.names(host)) and self.domain.port in (None, port)

    def opens(self, host: str, port: int | None) -> str:
        """The network rule for one fetch. A wildcard stays one, so that it opens no private address."""
        return hostnames.join_authority(self.domain.host if self.domain.wildcard else host, port)

    @property
    def sandbox_glob(self) -> str:
        """The path as `filesystem.hide` and `filesystem.protect` spell it."""
        written = (self.specifier or "**").rstrip("/") or "**"
        if written.startswith("//"):
            return "/" + written.lstrip("/")
        if written.startswith("/"):
            return "." + written
        return written if "/" in written or written in ("~", ".", "..") else f"**/{written}"

    @property
    def looks_absolute(self) -> bool:
        written = self.specifier or ""
        if self.tool not in (*READERS, *EDITORS) or not re.match(r"/[^/]", written):
            return False
        first = written.split("/")[1]
        known = os.path.lexists(f"/{first}") or first in ("Users", "home")
        return known and not os.path.lexists(os.path.join(self.workspace, first))

    @cached_property
    def _paths(self) -> glob.WcMatcher[str]:
        written, base = self.sandbox_glob, self.workspace
        if written == "~" or written.startswith("~/"):
            written, base = written[2:], str(paths.home())
        elif written.startswith("/"):
            written, base = written[1:], "/"
        # A name such as `[id]` is taken both as a glob and as it stands.
        patterns = {
            os.path.normpath(os.path.join(glob.escape(start), rest)).removesuffix("/**")
            for start in (base, os.path.realpath(base))
            for rest in (written, glob.escape(written))
        }
        return glob.compile([each + tail for each in patterns for tail in ("", "/**")], flags=_GLOB)


def _fits(pattern: str, text: str) -> bool:
    return fnmatchcase(text, re.sub(r"[\[?]", r"[\g<0>]", pattern))


def split_list(text: str) -> list[str]:
    """The rules in a flag's value, which commas or spaces part outside brackets."""
    rules, depth = [""], 0
    for character in text:
        depth += (character == "(") - (character == ")")
        if depth <= 0 and (character == "," or character.isspace()):
            rules.append("")
        else:
            rules[-1] += character
    return [rule for rule in rules if rule]

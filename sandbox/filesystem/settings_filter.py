"""Keeps the allowlisted part of one file's or one variable's settings, and notes what it had to leave out."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import date, time
from typing import Any, NamedTuple

from sandbox.filesystem import registry_urls
from sandbox.filesystem.package_tools import DATA, PackageTool

# What a variable may put at the start of a value, or in a URL's host. Anything else may be a secret.
_HARMLESS_START = r"[\w+]+://.*|/.*|true|false|\d{1,9}"
_HARMLESS_HOST = r"[\w-]+(?:\.[\w-]+)+(?::\d+)?|localhost(?::\d+)?|\d{1,5}"
# A project may bring a file, so the time that it takes is bounded.
_MAX_VALUE_LENGTH = 4096


class LeftOut(NamedTuple):
    """A credential, with its host and the variable that held it, where they are known."""

    host: str
    variable: str
    # The proxy puts a secret only in headers, so it cannot supply one of these.
    is_in_path: bool = False


@dataclass
class Filter:
    tool: PackageTool
    environ: Mapping[str, str]
    # The names of the variables that the sandbox is given.
    given: Collection[str]
    # Where a relative path starts, unless that is the working folder.
    base: str = ""
    # The placeholders that stand where credentials were.
    held: Collection[str] = ()

    left_out: list[LeftOut] = field(default_factory=list)
    # The registries and paths that were kept.
    targets: list[str] = field(default_factory=list)
    has_skippable: bool = False

    def keep(self, value: Any, path: tuple[str, ...] = ()) -> Any:
        """What is copied of `value`, or None."""
        if isinstance(value, dict):
            return self._keep_table(value, path)
        if isinstance(value, str) and value in self.held:
            return value
        kind = self.tool.kind(path)
        if kind not in (None, "credentials") and isinstance(value, str) and len(value) > _MAX_VALUE_LENGTH:
            raise ValueError(f"it has a value of more than {_MAX_VALUE_LENGTH:,} characters")
        # Such as an alias for `publish --token`.
        if kind == "plain" and re.search(DATA["credential_option"], str(value)):
            return None
        if isinstance(value, list) and value:
            return [kept for each in value if (kept := self.keep(each, path)) is not None] or None
        if kind == "credentials" or (kind == "urls" and not re.match(r"\w+://|/|\$", str(value))):
            return self._keep_credential(str(value), path)
        if kind is None or not isinstance(value, str):
            return (value.isoformat() if isinstance(value, date | time) else value) if kind else None
        text = self._expand(value)
        if kind in ("registries", "urls", "skippable", "paths"):
            return self._keep_target(text, kind)
        if kind not in ("plain", "companions"):
            text = " ".join(re.findall(kind, text))
        # A variable that the sandbox lacks would stop some tools.
        if (value and not text) or self._missing(text):
            return None
        return re.sub(r"\S+://\S+|[^\s:@/]+:[^\s@]+@\S+\.\S+", lambda url: self._clean(url[0]), text)

    def _keep_table(self, table: Mapping[str, Any], path: tuple[str, ...]) -> dict[str, Any] | None:
        kept = {}
        for key, value in table.items():
            if len(key) > _MAX_VALUE_LENGTH:
                continue
            # A key can be a URL too.
            url = key[key.find("//") :].rpartition("/:")[0] or key[key.find("//") :]
            if "//" in key and self._clean(f"https:{url}") != f"https:{url}":
                continue
            if (inner := self.keep(value, (*path, key))) is not None:
                kept[key] = inner
        if all(self.tool.kind((*path, key)) == "companions" for key in kept):
            return None
        if not path and not any(self.tool.kind([key]) == "credentials" for key in kept):
            return {key: value for key, value in kept.items() if self.tool.kind([key]) != "companions"}
        return kept

    def _keep_credential(self, value: str, path: tuple[str, ...]) -> str | None:
        found = re.fullmatch(rf"(?:(?:Bearer|Basic) )?(?:{self.tool.reference})", value)
        if found and found["name"] in self.given:
            return self._expand(value)
        self.left_out.append(LeftOut(registry_urls.authority(" ".join(path)), found["name"] if found else ""))
        return None

    def _keep_target(self, text: str, kind: str) -> str:
        if self.base and text and ":" not in text:
            text = os.path.normpath(os.path.join(self.base, text))
        cleaned = text if kind == "paths" and "://" not in text else self._clean(text)
        self.targets += re.findall(r"[^\s,|]+", cleaned) if ":" in cleaned or not self.base else [cleaned]
        self.has_skippable |= kind == "skippable"
        return cleaned

    def _clean(self, text: str) -> str:
        cleaned = registry_urls.without_credentials(text, self._is_given)
        if cleaned != text:
            in_path = registry_urls.LEFT_OUT in cleaned or registry_urls.UNUSABLE_HOST in cleaned
            self.left_out.append(
                LeftOut(registry_urls.authority(cleaned), next(iter(self._missing(text)), ""), in_path)
            )
        return cleaned

    def _is_given(self, text: str) -> bool:
        found = re.fullmatch(self.tool.reference, text)
        return text in self.held or bool(found and found["name"] in self.given)

    def _missing(self, text: str) -> list[str]:
        return [
            each["name"] for each in re.finditer(self.tool.reference, text) if each["name"] not in self.given
        ]

    def _expand(self, text: str) -> str:
        """Fill in the host's variables where they cannot be credentials, and drop the defaults of the others."""

        def expand(found: re.Match[str]) -> str:
            before, after = text[: found.start()], text[found.end() :]
            in_host = re.fullmatch(r"\w+://[^/]*", before) and "@" not in after.partition("/")[0]
            value = self.environ.get(found["name"]) or (found["default"] or "").lstrip(":-?")
            harmless = _HARMLESS_HOST if in_host else "(?!)" if before else _HARMLESS_START
            if found["name"] not in self.given and re.fullmatch(harmless, value):
                return value
            return found[0].replace(found["default"] or "", "")

        return re.sub(self.tool.reference, expand, text)

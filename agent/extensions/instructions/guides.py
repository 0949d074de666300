"""The standing instructions of the user and the project: AGENTS.md, CLAUDE.md, rules, and the files they import."""

import os
import re
import shlex
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from wcmatch import glob

from sandbox.util import paths
from sandbox.util.pathnames import ancestors, within
from sandbox.util.text import listing, printable

from . import documents, markup
from .sources import OUTSIDE, SourceFile, Sources

GUIDES = ("AGENTS.md", ".claude/AGENTS.md", "CLAUDE.md", ".claude/CLAUDE.md", "CLAUDE.local.md")
MAX_GUIDE_BYTES = 32 << 10
MAX_IMPORT_DEPTH = 4
_RULES = ".claude/rules"
_MAX_IMPORTS = 200  # At each depth.
_OTHER_NAMES = (
    "agents.md",
    "Agents.md",
    "AGENTS.MD",
    "claude.md",
    "Claude.md",
    "CLAUDE.MD",
    "AGENTS.override.md",
)
_ONLY_AT_START = (".claude/skills", ".agents/skills", ".claude/commands", ".claude/agents")
_GLOB_FLAGS = glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE | glob.MATCHBASE | glob.NEGATE
_Order = tuple[int, ...]  # A guide's place among its siblings, after that of each guide that led to it.


@dataclass(frozen=True)
class _Guide:
    file: SourceFile
    text: str
    folder: str  # The one that it is for. It is empty for the user's.
    is_main: bool  # It is neither a rule nor an import.
    applies_to: Callable[[str], bool] | None = None  # For a rule with `paths`, and for what that imports.


class Guides:
    def __init__(self, sources: Sources) -> None:
        self._sources, self._env, self._omissions = sources, sources.env, sources.omissions
        self._lock = threading.Lock()  # Subagents run concurrently.
        self._at_start: list[_Guide] = []
        self._by_folder: dict[str, list[_Guide]] = {}
        self._by_file: dict[str, list[_Guide]] = {}

    def section(self) -> str:
        """Read the guides afresh, and return those that always apply: the user's, then from the root down.

        If they do not all fit, guides have priority over rules and imports. Among each, the user's have, and then
        those nearest to the workspace.
        """
        folders = self._sources.project_folders()
        self._at_start = [*self._user_guides(), *self._project_guides(folders, at_start=True)]
        self._by_folder, self._by_file = {folder: [] for folder in folders}, {}
        self._report_above(folders[0])
        guides = _distinct(guide for guide in self._at_start if not guide.applies_to)
        ranked = sorted(guides, key=lambda guide: (not guide.is_main, bool(guide.folder), -len(guide.folder)))
        shown = self._fit(ranked, self._max_bytes)
        parts = [shown[guide.file.path] for guide in guides if guide.file.path in shown]
        if others := [printable(guide.file.path) for guide in guides if guide.file.path not in shown]:
            parts.append(f"[left out: too long] {listing(others, self._env.workspace)}")
        self._omissions.flush()
        return "\n\n".join(parts)

    def for_files(self, files: Iterable[str]) -> dict[str, str]:
        """A prompt section for each guide of a subfolder, and each rule with `paths`, that covers one of `files`."""
        files = [path for path in files if within(path, self._env.workspace)]
        with self._lock:
            new = {path: self._folders_of(path) for path in files if path not in self._by_file}
            unread = sorted({folder for above in new.values() for folder in above} - self._by_folder.keys())
            found = self._project_guides(unread, at_start=False)
            self._by_folder |= {name: [guide for guide in found if guide.folder == name] for name in unread}
            for path, above in new.items():
                guides = [*self._at_start, *(guide for folder in above for guide in self._by_folder[folder])]
                self._by_file[path] = [
                    each for each in guides if not each.applies_to or each.applies_to(path)
                ]
        always = _distinct(guide for guide in self._at_start if not guide.applies_to)
        added = _distinct([*always, *(guide for path in files for guide in self._by_file[path])])[
            len(always) :
        ]
        used = sum(len(guide.text.encode()) for guide in always)
        shown = self._fit(added, max(self._max_bytes - used, self._max_bytes // 2))
        self._omissions.flush()
        return {"instructions:" + re.sub(r"[^\w./-]", "_", path): text for path, text in shown.items()}

    @property
    def _max_bytes(self) -> int:
        return min(MAX_GUIDE_BYTES, self._env.policy.agent.context_window)

    def _fit(self, guides: Sequence[_Guide], remaining: int) -> dict[str, str]:
        shown = {}
        for guide in guides:
            path, content = guide.file.path, guide.text.encode()
            heading = f"# From {'' if guide.folder else 'the user, in '}{printable(path)}\n"
            if len(content) > remaining:
                how = "cut" if remaining > 0 else "passed over"
                self._omissions.add(f"{how}, as guides and rules may take {self._max_bytes:,} bytes", path)
            if remaining > 0:
                text = self._env.redact(guide.text).encode()[:remaining].decode(errors="ignore")
                shown[path] = heading + text + "\n[cut: too long]" * (len(content) > remaining)
            remaining -= len(heading) + len(content)
        return shown

    def _folders_of(self, path: str) -> list[str]:
        return [folder for folder in ancestors(path) if within(folder, self._env.workspace)][::-1]

    def _report_above(self, top: str) -> None:
        for path in (os.path.join(folder, name) for folder in ancestors(top) for name in GUIDES):
            if os.path.lexists(path) and os.path.dirname(path) != str(paths.home() / ".claude"):
                self._omissions.skip(path, "it is above the project")

    def _user_guides(self) -> list[_Guide]:
        if not self._env.provenance.user_files:
            return []
        own = [
            str(path) for name in ("AGENTS.md", "CLAUDE.md") if os.path.lexists(path := paths.config() / name)
        ]
        claudes = [str(path)] if os.path.lexists(path := paths.home() / ".claude/CLAUDE.md") else []
        main = self._sources.read_on_host(own) or self._sources.read_on_host(claudes)
        rules = self._sources.read_on_host(self._sources.list_on_host(paths.home() / _RULES))
        guides = self._with_imports(
            [self._guide(file, "", is_rule=file.path in rules) for file in (main | rules).values()]
        )
        for name in claudes if main.keys() & own else ():
            if os.path.realpath(name) not in (guide.file.real for guide in guides):
                self._omissions.skip(name, "the guide beside your config takes its place")
        return guides

    def _project_guides(self, folders: Sequence[str], *, at_start: bool) -> list[_Guide]:
        unused = _OTHER_NAMES if at_start else _ONLY_AT_START
        places = {
            os.path.join(folder, name): (folder, name)
            for folder in folders
            for name in (*GUIDES, _RULES, *unused)
        }
        listed = self._sources.list_in_sandbox(list(places))
        wanted = {
            path: places[place]
            for place in places
            for path in listed[place]
            if places[place][1] not in unused
        }
        for place, (folder, name) in places.items():
            if name in unused and listed[place]:
                if not at_start:
                    self._omissions.skip(place, "skills, commands and subagents are not read from subfolders")
                elif name in os.listdir(folder):  # A file system may ignore letter case.
                    self._omissions.skip(place, "a guide must be named AGENTS.md or CLAUDE.md")
        return self._with_imports(
            [
                self._guide(file, wanted[path][0], is_rule=wanted[path][1] == _RULES)
                for path, file in self._sources.read_in_sandbox(list(wanted)).items()
            ]
        )

    def _guide(self, file: SourceFile, folder: str, *, is_rule: bool = False) -> _Guide:
        text, applies_to = re.sub(r"\r\n?", "\n", file.content.decode("utf-8-sig", "replace")), None
        if "\0" in text:
            self._omissions.skip(file.path, "it is not UTF-8 text")
            text = ""
        elif "\ufffd" in text[:-1]:
            self._omissions.add("some characters were lost, as it is not UTF-8 text", file.path)
        if is_rule:
            try:
                rule = documents.parse_text(file.path, text)
                applies_to, text = _matcher(rule.items("paths"), folder or self._env.workspace), rule.body
                rule.report_unsupported(("paths", "name", "description"), self._omissions)
            except ValueError as error:
                self._omissions.add(f"applied to every file, as {error}", file.path)
        return _Guide(file, markup.without_comments(text).strip(), folder, not is_rule, applies_to)

    def _with_imports(self, guides: list[_Guide]) -> list[_Guide]:
        """Each guide, followed by what it imports. All the imports of one depth are read together."""
        # A rule with `paths` must not keep another guide from importing the same file.
        seen = {(guide.file.path, guide.folder, guide.applies_to) for guide in guides}
        level: list[tuple[_Order, _Guide]] = [((number,), guide) for number, guide in enumerate(guides)]
        found = level
        for depth in range(MAX_IMPORT_DEPTH + 1):
            wanted: list[tuple[_Order, _Guide, str, str]] = []
            for order, guide in level:
                for reference in markup.references(guide.text):
                    path = self._resolve(reference, guide.file)
                    if (key := (path, guide.folder, guide.applies_to)) not in seen:
                        seen.add(key)
                        wanted.append(((*order, len(wanted)), guide, reference, path))
            for _, guide, reference, _ in wanted[_MAX_IMPORTS:]:
                self._omissions.add(
                    f"imports past the first {_MAX_IMPORTS}", guide.file.path, f"@{reference}"
                )
            files = self._read_imports([entry[1:] for entry in wanted[:_MAX_IMPORTS]])
            level = [
                (order, replace(self._guide(file, guide.folder), is_main=False, applies_to=guide.applies_to))
                for (order, guide, _, _), file in zip(wanted, files, strict=False)
                if file
            ]
            found = found + level if depth < MAX_IMPORT_DEPTH else found
        for _, guide in level:
            self._omissions.skip(guide.file.path, f"imports are followed only {MAX_IMPORT_DEPTH} deep")
        return [guide for _, guide in sorted(found, key=lambda entry: entry[0])]

    def _resolve(self, reference: str, importer: SourceFile) -> str:
        path = reference.partition("#")[0]
        if path.startswith("~/"):
            path = str(paths.home()) + path[1:]
        return os.path.normpath(os.path.join(os.path.dirname(importer.real), path))

    def _read_imports(self, wanted: list[tuple[_Guide, str, str]]) -> list[SourceFile | None]:
        """Only a file that no sandbox could have written may import from the host, or it could name a key."""
        on_host = [guide.file.is_users and not within(path, self._env.workspace) for guide, _, path in wanted]
        in_sandbox = self._sources.probe(
            [path for (_, _, path), host in zip(wanted, on_host, strict=True) if not host],
            documents.MAX_BYTES,
        )
        found: list[SourceFile | None] = []
        for (guide, reference, path), host in zip(wanted, on_host, strict=True):
            if not host:
                file: SourceFile | None = next(in_sandbox)
            elif os.path.lexists(path):
                file = self._sources.read_on_host([path]).get(path)
            else:
                file = SourceFile(path, "missing")
            if file and file.kind in ("missing", "folder") and not _is_import(reference, guide.text):
                file = None
            elif file and file.kind == "missing":
                if host or within(path, self._env.workspace) or not os.path.lexists(path):
                    self._omissions.add("imports that do not exist", guide.file.path, f"@{reference}")
                elif guide.folder:
                    self._omissions.skip(path, OUTSIDE)
                else:
                    cure = f"if that file is as you wrote it: sandbox trust {shlex.quote(guide.file.real)}"
                    self._omissions.skip(
                        path, f"a sandbox could have written the file that imports it\n{cure}"
                    )
                file = None
            found.append(file if file and self._sources.accept(file, imported=True) else None)
        return found


def _is_import(reference: str, text: str) -> bool:
    return markup.looks_like_path(reference) or f"@{reference}" in (
        line.strip("-* ") for line in text.split("\n")
    )


def _distinct(guides: Iterable[_Guide]) -> list[_Guide]:
    """CLAUDE.md is often a copy of AGENTS.md, a symlink to it, or an import of it."""
    by_text: dict[str, _Guide] = {}
    for guide in guides:
        by_text.setdefault(guide.text, guide)
    return [guide for guide in by_text.values() if guide.text]


def _matcher(items: list[str], folder: str) -> Callable[[str], bool] | None:
    """As in .gitignore, a pattern with no slash matches at any depth, and one for a folder matches all in it."""
    patterns: list[str] = [
        pattern
        for item in items
        for part in re.findall(r"(?:\{[^{}]*\}|[^,])+", item)
        if (
            pattern := part.strip()
            .strip("\"'[]" if item.startswith("[") else "\"'")
            .removeprefix("./")
            .strip("/")
        )
    ]
    if not patterns or patterns == ["**"]:
        return None
    try:
        matcher = glob.compile(
            [pattern + tail for pattern in patterns for tail in ("", "/**")], flags=_GLOB_FLAGS
        )
    except Exception:  # wcmatch has no public class for its errors.
        raise ValueError("its paths are not valid, or expand to too many patterns") from None
    return lambda path: within(path, folder) and matcher.match(os.path.relpath(path, folder))

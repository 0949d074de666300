"""Lists and reads instruction files: a project's in the sandbox, many in one round trip, and the user's on the host."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sandbox.filesystem import git
from sandbox.policy import trust
from sandbox.policy.taint import Taint, planted_link_error
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import ancestors, trace, within
from sandbox.util.paths import holds_home

from ...approvals import Approver
from ...environment import SandboxEnvironment
from ...permissions.rules import READERS
from .documents import MAX_BYTES
from .omissions import Omissions

MAX_FILES = 2000  # In one folder, with its subfolders.
OUTSIDE = "the sandbox cannot see it\nto allow it: --read PATH"
_MAX_TOTAL_BYTES = 64 << 20
_FILES_PER_QUERY = 500
_SKILL_DEPTH = 3  # One more than a skill's, so that a misplaced one is noticed.
_PRELUDE = "PATH=/usr/bin:/bin:$PATH; mark=$1; shift\n"
# Each argument's record ends with `mark`, which is random so that no file can forge another's.
_LIST = f"""for path; do
    depth=; case $path in */skills) depth='-maxdepth {_SKILL_DEPTH}';; esac
    if [ -d "$path" ]; then
        {{ find -L "$path" $depth -name .git -prune -o ! -type d \\( -iname '*.md' -o -type l \\) -print0 &&
            printf ok; }} | head -c 1000000
    elif [ -e "$path" ] || [ -L "$path" ]; then printf '%s\\0ok' "$path"
    else printf ok; fi
    printf %s "$mark"
done"""
_READ = """max_bytes=$1; shift
for path; do
    if [ -d "$path" ]; then printf 'folder\\0\\0'
    elif [ -f "$path" ] && cd -P "${path%/*}/"; then
        real=${PWD%/}/${path##*/}; [ ! -L "$path" ] || real=$(readlink -f "$path")
        printf 'file\\0%s\\0' "$real"
        [ "$max_bytes" = 0 ] || head -c "$max_bytes" "$real" || printf 'failed%s' "${mark%?}"
    elif [ -e "$path" ]; then printf 'unreadable\\0\\0'
    elif [ -L "$path" ]; then printf 'dangling\\0\\0'
    else printf 'missing\\0\\0'; fi
    printf %s "$mark"
done"""
_REASONS = {
    "folder": "it is a folder",
    "unreadable": "it cannot be read",
    "dangling": "it is a symlink to nothing that the sandbox can see",
    "missing": OUTSIDE,
    "unread": "there are too many files, or they are too large",
}


@dataclass(frozen=True)
class SourceFile:
    path: str
    kind: str  # "file", or a key of _REASONS.
    real: str = ""
    content: bytes = b""  # Cut at one byte more than MAX_BYTES, if it was read in the sandbox.
    is_users: bool = False  # No sandbox could have written it.


class Sources:
    """Whatever cannot be listed or read is added to `omissions`."""

    def __init__(self, env: SandboxEnvironment, approver: Approver, omissions: Omissions) -> None:
        self.env, self.approver, self.omissions = env, approver, omissions

    def project_folders(self) -> list[str]:
        """From the repository's root, or outside a repository from the workspace, down to where commands start."""
        workspace, cwd = self.env.workspace, self.env.cwd
        top = git.enclosing_checkout(workspace) or workspace
        folders = (folder for folder in reversed((cwd, *ancestors(cwd))) if within(folder, top))
        return [folder for folder in folders if within(folder, workspace) or not holds_home(folder)]

    def list_in_sandbox(self, paths: Sequence[str]) -> dict[str, list[str]]:
        """For each path: itself if it is a file, or else the Markdown files and dangling symlinks below it."""
        records, found = self._query(_LIST, [], paths), {}
        for path, record in zip(paths, [*records, *[b""] * len(paths)], strict=False):
            *names, status = record.split(b"\0")
            if status != b"ok":
                self.omissions.add("could not be listed in full", path)
            if not (names or within(path, self.env.workspace)) and os.path.lexists(path):
                self.omissions.skip(path, OUTSIDE)
            found[path] = self._limited(sorted(self._from_guest(name) for name in names))
        return found

    def list_on_host(self, folder: Path) -> list[str]:
        """The same for a folder of the user's."""
        if not os.path.lexists(folder):
            return []
        depth = _SKILL_DEPTH if folder.name == "skills" else 20
        return self._limited(sorted(self._walk(str(folder), depth, self.env.taint(), set())))

    def probe(self, paths: Sequence[str], max_bytes: int = 0) -> Iterator[SourceFile]:
        """What each path is in the sandbox, where a symlink cannot expose a host file."""
        pending, remaining = list(paths), _MAX_TOTAL_BYTES
        while pending and remaining > 0:
            if not (records := self._query(_READ, [str(max_bytes)], pending[:_FILES_PER_QUERY])):
                break
            for path, record in zip(pending, records, strict=False):
                kind, real, content = [*record.split(b"\0", 2), b"", b""][:3]
                yield SourceFile(path, os.fsdecode(kind), self._from_guest(real), content)
                remaining -= len(content)
            pending = pending[len(records) :]
        yield from (SourceFile(path, "unread") for path in pending)

    def read_in_sandbox(self, paths: Sequence[str]) -> dict[str, SourceFile]:
        return {file.path: file for file in self.probe(paths, MAX_BYTES + 1) if self.accept(file)}

    def accept(self, file: SourceFile, *, imported: bool = False) -> bool:
        """The sandbox hides only the denied files that existed when it started, so the rules are checked too."""
        if file.kind != "file":
            self.omissions.skip(file.path, _REASONS.get(file.kind, _REASONS["unreadable"]))
            return False
        permissions = self.approver.permissions
        for rule in (*permissions.deny, *permissions.ask):
            if (
                rule.tool in READERS and (rule.matches_path(file.path) or rule.matches_path(file.real))
                if rule.specifier
                else imported and rule.matches_tool("Read")
            ):
                self.omissions.skip(file.path, f"the rule {rule.text} covers it")
                return False
        return True

    def read_on_host(self, paths: Iterable[str]) -> dict[str, SourceFile]:
        found, taint = {}, self.env.taint()
        for path in paths:
            real = trace(path).real
            try:
                content = self.env.read_user_file(Path(path))
            except PolicyError as error:
                self.omissions.skip(path, str(error).replace(f"cannot read {real}", "it cannot be read"))
                continue
            is_users = not taint.covers(real) or trust.is_trusted(Path(real), content)
            found[path] = SourceFile(path, "file", real, content, is_users)
        return found

    def _walk(self, path: str, depth: int, taint: Taint, above: set[str]) -> Iterator[str]:
        resolved = trace(path)
        if link := taint.planted_link(resolved):
            if depth == _SKILL_DEPTH - 1 and os.path.dirname(path).endswith("/skills"):
                return  # It was named when the sandbox was refused this skill's folder.
            self.omissions.skip(path, planted_link_error(link, resolved.real))
        elif not os.path.isdir(path):
            yield from [path] if path.lower().endswith(".md") or not os.path.exists(path) else ()
        elif depth and resolved.real not in above and not path.endswith("/.git"):
            try:
                names = os.listdir(path)
            except OSError:
                names = []
                self.omissions.add("could not be listed in full", path)
            for name in names:
                yield from self._walk(f"{path}/{name}", depth - 1, taint, above | {resolved.real})

    def _limited(self, paths: list[str]) -> list[str]:
        # The other files of a skill's folder must not crowd out the skills.
        paths.sort(key=lambda path: not path.lower().endswith("/skill.md"))
        for path in paths[MAX_FILES:]:
            self.omissions.skip(path, f"its folder has more than {MAX_FILES:,} files")
        return paths[:MAX_FILES]

    def _query(self, script: str, words: list[str], paths: Sequence[str]) -> list[bytes]:
        """The records that came whole. Output stops short of the size at which its middle would be cut."""
        if not paths:
            return []
        mark, workspace = os.urandom(16).hex(), self.env.workspace
        guest = self.env.to_guest_path(workspace)
        in_guest = [guest + path[len(workspace) :] if within(path, workspace) else path for path in paths]
        command = f"{_PRELUDE}{{ {script}\n}} 2>/dev/null | head -c 8000000"
        output = self.env.sandbox.run_unlogged(["sh", "-c", command, "sh", f"{mark}.", *words, *in_guest])
        return [
            b"unreadable\0\0" if record.endswith(f"failed{mark}".encode()) else record
            for record in output.split(f"{mark}.".encode())[:-1]
        ]

    def _from_guest(self, name: bytes) -> str:
        path, guest = os.fsdecode(name), self.env.to_guest_path(self.env.workspace)
        return self.env.workspace + path[len(guest) :] if within(path, guest) else path

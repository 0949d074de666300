"""The data types of a held change. Manifests and archives store them as lists, so field order is fixed."""

from typing import Literal, NamedTuple

# A `ref` is a branch, a tag or HEAD, wherever git keeps it. `special` covers sockets, pipes and devices.
Kind = Literal["file", "folder", "link", "special", "ref"]
Stage = Literal["held", "applying", "applied", "undoing"]
NO_MODE, LINK_MODE, GITLINK_MODE = "000000", "120000", "160000"  # In git's notation.


class Entry(NamedTuple):
    """What is at one path."""

    kind: Kind
    mode: int = 0
    size: int = 0
    value: str = ""  # A link's target, a ref's value, or a file's digest if it has been computed.
    blob: str = ""  # The name of a file's content in the blob store, if it is stored.
    written: int = 0  # A file's mtime, in nanoseconds.


class Change(NamedTuple):
    path: str
    before: Entry | None
    after: Entry | None
    # The path also changed on the host during the run, so `before` is not what the run saw.
    contested: bool = False
    stage: Stage = "held"

    @property
    def kinds(self) -> set[Kind]:
        return {entry.kind for entry in (self.before, self.after) if entry}

    @property
    def removes_folder(self) -> bool:
        return is_a("folder", self.before) and not is_a("folder", self.after)

    def reversed(self) -> "Change":
        return self._replace(before=self.after, after=self.before)


def is_a(kind: Kind, entry: Entry | None) -> bool:
    return entry is not None and entry.kind == kind


def git_mode(entry: Entry | None) -> str:
    if not entry or entry.kind not in ("file", "link"):
        return NO_MODE
    return LINK_MODE if entry.kind == "link" else "100755" if entry.mode & 0o100 else "100644"

"""Where a run's held changes are kept: a manifest, the blobs and, during the run, its layers."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from sandbox.review.blobs import Blobs, flush
from sandbox.review.entries import Change, Entry
from sandbox.util import paths
from sandbox.util.errors import SandboxError
from sandbox.util.files import remove_tree

VERSION = 1


class BusyError(SandboxError):
    """Another process, or another part of this one, is using the held changes."""


class Layers(NamedTuple):
    """A run's writable layers, which have not been read into changes yet."""

    started: int
    overlays: list[str]  # The roots that have an overlay. The others have a copy.
    spared: list[str]  # Hidden and read-only paths, which the run cannot have changed.
    originals: dict[str, Entry]  # Each repository's index and packed refs, as they were at the start.


@dataclass
class Manifest:
    roots: list[str]  # The workspace, then a linked worktree's shared git folder.
    changes: list[Change] = field(default_factory=list)
    layers: Layers | None = None

    @property
    def pending(self) -> list[Change]:
        return [change for change in self.changes if change.stage != "applied"]

    @property
    def interrupted(self) -> bool:
        return any(change.stage in ("applying", "undoing") for change in self.changes)


class ChangeStore:
    """One run's folder. Whoever changes it holds its lock, as the run itself does while it lives."""

    def __init__(self, run: str) -> None:
        if not (run.isascii() and run.replace("-", "").isalnum()):
            raise SandboxError(f"{run!r} is not the id of a run")
        self.run = run
        self.folder = Path(os.path.realpath(paths.state()), "held", run)
        self.blobs = Blobs(self.folder / "blobs")
        self.live = self.folder / "live"
        self._manifest = self.folder / "held.json"

    def exists(self) -> bool:
        return self._manifest.exists()

    def layer(self, number: int, part: str = "files") -> str:
        return f"{self.live}/{number}/{part}"

    @contextmanager
    def locked(self) -> Iterator[None]:
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BusyError(
                    f"run {self.run} is still going, or another command is using its changes; wait for that"
                ) from None
            try:
                yield
            finally:
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may still have the descriptor.
        finally:
            os.close(descriptor)

    def load(self) -> Manifest:
        try:
            data = json.loads(self._manifest.read_bytes())
            check_version(data["v"], f"the changes of run {self.run}")
            layers = data["layers"] and Layers(*data["layers"])
            if layers:
                layers.originals.update({path: Entry(*entry) for path, entry in layers.originals.items()})
            return Manifest(data["roots"], [_change(*change) for change in data["changes"]], layers)
        except (ValueError, KeyError, TypeError):
            raise SandboxError(
                f"{self._manifest} is damaged; `sandbox discard {self.run}` removes what is left"
            ) from None

    def save(self, manifest: Manifest, *, durable: bool = True) -> None:
        draft = self.folder / "held.draft"
        draft.write_text(json.dumps({"v": VERSION, **vars(manifest)}))
        if durable:
            flush(draft)
        os.replace(draft, self._manifest)
        if durable:
            flush(self.folder)

    def keep(self, manifest: Manifest) -> None:
        """Save settled changes and drop all that they do not need. If there are none, nothing is left."""
        if manifest.changes:
            self.save(manifest)
            remove_tree(self.live)
            self.blobs.keep_only(manifest.changes)
        else:
            self.erase()

    def erase(self) -> None:
        self._manifest.unlink(missing_ok=True)  # First, or half-erased layers would read as deletions.
        remove_tree(self.folder)


def _change(path: str, before: list[Any] | None, after: list[Any] | None, *rest: Any) -> Change:
    return Change(path, Entry(*before) if before else None, Entry(*after) if after else None, *rest)


def check_version(version: int, what: str) -> None:
    if version > VERSION:
        raise SandboxError(f"{what} were stored by a newer version of this program; upgrade it")


@contextmanager
def explained(doing: str, hint: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = f" ({error.filename})" if isinstance(error.filename, str) else ""
        raise SandboxError(f"cannot {doing}: {error.strerror or error}{place}\n{hint}".strip()) from None


def held_size(run: str) -> int | None:
    """The bytes that a run's held changes take up, or None if nothing waits to be applied."""
    shelf = ChangeStore(run)
    if not shelf.exists():
        return None
    with suppress(SandboxError, OSError):  # What cannot be read counts as held, so that nothing deletes it.
        manifest = shelf.load()
        if manifest.layers:
            from sandbox.review.collect import collect_changes

            with shelf.locked():
                manifest = collect_changes(shelf)
        pending = manifest.pending
        return sum(change.after.size for change in pending if change.after) if pending else None
    size = 0
    for folder, _, names in os.walk(shelf.folder):
        with suppress(OSError):
            size += sum(os.lstat(f"{folder}/{name}").st_size for name in names)
    return size


def remove(run: str) -> None:
    """Delete a run's held changes, and what `apply --undo` would need."""
    shelf = ChangeStore(run)
    if shelf.folder.exists():
        with explained(f"remove the changes of run {run}"), shelf.locked():
            shelf.erase()


def pack(run: str, file: str | Path) -> None:
    """Write a run's held changes to one file, for `unpack` on another machine."""
    from sandbox.review import archive

    with explained(f"pack the changes of run {run}"):
        archive.pack(ChangeStore(run), Path(file))


def unpack(file: str | Path, run: str, workspace: str | Path) -> None:
    """Hold the changes in a file from `pack` as those of `run`, for a workspace with the same content."""
    from sandbox.review import archive

    with explained(f"unpack the changes of run {run}"):
        archive.unpack(Path(file), ChangeStore(run), os.path.realpath(workspace))

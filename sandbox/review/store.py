"""The change store: a run's manifest (held.json), its blobs and, until they are collected, its layers."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from sandbox.review.blobs import BlobStore, fsync_path
from sandbox.review.entries import Change, Entry
from sandbox.util import names, paths
from sandbox.util.errors import SandboxError
from sandbox.util.files import remove_tree
from sandbox.util.pathnames import link_target

VERSION = 2


class BusyError(SandboxError):
    """Another process, or another part of this one, is using the held changes."""


class Layers(NamedTuple):
    """A run's writable layers, before they are collected. Stored as a list, so field order is fixed."""

    started: int  # In nanoseconds since the epoch.
    overlays: list[str]  # The roots that have an overlay. The others have a copy.
    excluded: list[str]  # Hidden and read-only paths, which the run cannot have changed.
    originals: dict[str, Entry]  # See `git.originals`.


@dataclass
class Manifest:
    """The content of held.json. The field names are its keys."""

    roots: list[str]  # The workspace, then a linked worktree's shared git folder.
    changes: list[Change] = field(default_factory=list)
    layers: Layers | None = None
    # The folders on the user's PATH when the run began, which may not be those of the shell that applies it.
    search_path: list[str] = field(default_factory=list)
    # The changes that `apply` merged or forced, as the run made them. An undo holds these again.
    conflicted: list[Change] = field(default_factory=list)
    # What was checked out when the run began. See `git.checkouts`.
    heads: dict[str, list[str]] = field(default_factory=dict)
    # The run's `protect` globs, by which new paths are flagged.
    protect: list[str] = field(default_factory=list)

    @property
    def pending(self) -> list[Change]:
        return [change for change in self.changes if change.stage != "applied"]

    @property
    def may_have_pending(self) -> bool:
        """Whether anything waits to be applied, as far as that is known without collecting the layers."""
        return bool(self.layers or self.pending)

    @property
    def interrupted(self) -> bool:
        return any(change.stage in ("applying", "undoing") for change in self.changes)


class ChangeStore:
    """One run's folder in the store. Every writer must hold its lock, which a live run holds throughout."""

    def __init__(self, run: str) -> None:
        # The id becomes a folder name, so this blocks path traversal.
        if not (run.isascii() and run.replace("-", "").isalnum()):
            raise SandboxError(f"{run!r} is not the id of a run")
        self.run = run
        self.folder = Path(os.path.realpath(paths.state()), "held", run)
        self.blobs = BlobStore(self.folder / "blobs")
        self.layers_folder = self.folder / "live"
        self._manifest = self.folder / "held.json"
        self._successor = self.folder.parent.parent / "resumed" / run  # A symlink whose target is a run id.

    def exists(self) -> bool:
        return self._manifest.exists()

    def last_saved(self) -> int:
        with suppress(FileNotFoundError):
            return self._manifest.stat().st_mtime_ns
        return 0

    def holder(self) -> "ChangeStore":
        """This store or, if its changes have moved to a run that resumed it, the one that has them now."""
        store = self
        while (later := link_target(str(store._successor))) and not (store.exists() and store.load().pending):
            store = ChangeStore(later)
        return store

    def set_successor(self, run: str) -> None:
        paths.make_private(self._successor.parent)
        self._successor.unlink(missing_ok=True)
        os.symlink(run, self._successor)

    def layer(self, number: int, part: str = "files") -> str:
        return f"{self.layers_folder}/{number}/{part}"

    @contextmanager
    def locked(self) -> Iterator[None]:
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if name := names.by_run().get(self.run):
                    hint = f"if it is running, stop it first: sandbox stop {name}"
                    raise BusyError(f"the changes of sandbox {name} are in use\n{hint}") from None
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
            check_version(data["v"], VERSION, f"the changes of run {self.run}")
            layers = data["layers"] and Layers(*data["layers"])
            if layers:
                layers.originals.update({path: Entry(*entry) for path, entry in layers.originals.items()})
            if data["v"] == 1:
                data |= {"search_path": [], "conflicted": [], "heads": {}}
            changes, conflicted = (
                [_change(*each) for each in data[key]] for key in ("changes", "conflicted")
            )
            search_path, protect = data["search_path"], data.get("protect", [])
            return Manifest(data["roots"], changes, layers, search_path, conflicted, data["heads"], protect)
        except (ValueError, KeyError, TypeError):
            raise SandboxError(
                f"{self._manifest} is damaged; `sandbox discard {self.run}` removes what is left"
            ) from None

    def save(self, manifest: Manifest, *, durable: bool = True) -> None:
        """Replace the manifest atomically."""
        temporary = self.folder / "held.draft"
        temporary.write_text(json.dumps({"v": VERSION, **vars(manifest)}))
        if durable:
            fsync_path(temporary)
        os.replace(temporary, self._manifest)
        if durable:
            fsync_path(self.folder)

    def save_and_prune(self, manifest: Manifest) -> None:
        """Save collected changes, and delete the layers and unused blobs. With no changes, delete it all."""
        if manifest.changes:
            self.save(manifest)
            remove_tree(self.layers_folder)
            self.blobs.remove_unused([*manifest.changes, *manifest.conflicted])
        else:
            self.delete()

    def delete(self) -> None:
        # The manifest goes first. After a crash, a half-deleted layer would read as the run's deletions.
        self._manifest.unlink(missing_ok=True)
        remove_tree(self.folder)


def _change(path: str, before: list[Any] | None, after: list[Any] | None, *rest: Any) -> Change:
    return Change(path, Entry(*before) if before else None, Entry(*after) if after else None, *rest)


def check_version(version: int, latest: int, what: str) -> None:
    if version > latest:
        raise SandboxError(f"{what} were stored by a newer version of this program; upgrade it")


@contextmanager
def explain_os_errors(action: str, hint: str = "") -> Iterator[None]:
    """Turn an `OSError` into a `SandboxError` that says which action failed."""
    try:
        yield
    except OSError as error:
        location = f" ({error.filename})" if isinstance(error.filename, str) else ""
        raise SandboxError(f"cannot {action}: {error.strerror or error}{location}\n{hint}".strip()) from None


def check_removable(store: ChangeStore, *, even_if_damaged: bool = False) -> None:
    """Raise if the store may have the only copy of a file of the user's."""
    try:
        interrupted = store.exists() and store.load().interrupted
    except SandboxError:
        if not even_if_damaged:
            raise
    else:
        if interrupted:
            raise SandboxError(
                f"run {store.run} is half applied, and holds the only copy of the files that it replaced\n"
                f"first finish with `sandbox apply {store.run}`, or take it back with --undo"
            )


def remove(run: str, *, even_if_damaged: bool = False) -> None:
    """Delete a run's held changes, and what `apply --undo` would need."""
    store = ChangeStore(run)
    if store.folder.exists():
        with explain_os_errors(f"remove the changes of run {run}"), store.locked():
            check_removable(store, even_if_damaged=even_if_damaged)
            store.delete()


@contextmanager
def exclusive_writing() -> Iterator[None]:
    """Wait until no other apply or undo is going. One lock serves all workspaces, as they can be nested."""
    with open(paths.make_private(paths.state()) / "apply.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)

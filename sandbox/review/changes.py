"""The public API of review: inspect, apply, undo or discard a run's held changes."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sandbox.audit import runs
from sandbox.review import apply, render, selection
from sandbox.review.blobs import BlobStore
from sandbox.review.classify import ClassifiedChanges
from sandbox.review.collect import collect_changes, read_layers
from sandbox.review.entries import Change
from sandbox.review.flags import classify
from sandbox.review.git import reflog
from sandbox.review.overview import Overview
from sandbox.review.store import (
    BusyError,
    ChangeStore,
    Manifest,
    exclusive_writing,
    explain_os_errors,
    remove,
)
from sandbox.util.errors import SandboxError

PathName = str | os.PathLike[str]


@dataclass(frozen=True, slots=True)
class Applied:
    """The result of `Changes.apply`."""

    paths: tuple[str, ...]  # Files, and refs such as `.git/refs/heads/main`.
    held_back: dict[str, str]  # Each flagged path that was left out, with the reason.
    merged: tuple[str, ...] = ()  # Those of `paths` that have the user's edits too.
    bytecode: tuple[str, ...] = ()  # The byte-code caches that were dropped.


class Changes:
    """The changes of a run under review. `run` is an id, a prefix of one, or `last`.

    The object is truthy while any change waits to be applied. While the run is going, its changes can be read
    but not applied or discarded. Paths are relative to the workspace.
    """

    def __init__(self, run: str) -> None:
        is_id = run.isascii() and run.isalnum() and ChangeStore(run).exists()
        self.run = run if is_id or runs.log_path(run).is_file() else runs.find(run, Path.cwd())
        self._store = ChangeStore(self.run)

    def __repr__(self) -> str:
        return f"Changes({self.run!r})"

    def __bool__(self) -> bool:
        with self._reading() as (manifest, _):
            return bool(manifest.pending)

    def summary(self, *paths: PathName) -> dict[str, Any]:
        """What `sandbox diff --json` prints."""
        with self._overview(paths) as overview:
            return {"v": 1, "run": self.run, **overview.data()}

    def diff(self, *paths: PathName, stat: bool = False, colour: bool = False) -> str:
        """What `sandbox diff` prints: the summary and, unless `stat`, a unified diff.

        Control characters are escaped, so it is safe to print on a terminal.
        """
        with self._overview(paths) as overview:
            lines = list(render.summary(self.run, overview.data()))
            if not stat and (body := list(render.coloured(overview.lines()))):
                lines += [("", ""), *body]
            return "".join(render.render(lines, colour))

    def patch(self, *paths: PathName) -> bytes:
        """A patch for `git apply`. It has the flagged files too, but no commits and no ignored folders."""
        with self._overview(paths) as overview:
            return "".join(f"{line}\n" for line in overview.patch()).encode()

    def apply(
        self, *paths: PathName, flagged: bool = False, overwrite: bool = False, merge: bool = False
    ) -> Applied:
        """Apply all the changes, or those at `paths`. A flagged path needs naming itself, or `flagged`.

        On a conflict nothing is applied. `merge` resolves one if the edits do not overlap, and `overwrite` takes
        the run's side.
        """
        with exclusive_writing(), self._locked() as manifest:
            if any(change.stage == "undoing" for change in manifest.changes):
                raise SandboxError(f"an undo was cut short; finish it with `sandbox apply --undo {self.run}`")
            with self._classified(manifest, self._store.blobs) as classified:
                named = selection.resolve(paths, classified)
                selected, held_back = selection.select(classified, named, flagged)
                merged = apply.apply(
                    self._store, manifest, classified, selected, overwrite=overwrite, may_merge=merge
                )
                flags = (classified.flags[change.path] for change in held_back)
                caches = [c for c in classified.left_out.values() if not classified.roles[c.path]]
                return Applied(
                    _reported_paths(selected, classified),
                    {classified.display_path(flag.path): flag.reason for flag in flags},
                    tuple(map(classified.display_path, merged)),
                    _reported_paths(caches, classified),
                )

    def undo(self, *paths: PathName) -> tuple[str, ...]:
        """Restore what `apply` replaced, and hold those changes again. Returns the paths restored."""
        with exclusive_writing(), self._locked() as manifest:
            reversals = [change.reversed() for change in manifest.changes if change.stage != "held"]
            if not reversals:
                raise SandboxError(f"nothing of run {self.run} has been applied, so there is nothing to undo")
            with ClassifiedChanges(manifest, reversals, self._store.blobs) as classified:
                selected, _ = selection.select(classified, selection.resolve(paths, classified), flagged=True)
                return _reported_paths(apply.undo(self._store, manifest, classified, selected), classified)

    def discard(self) -> None:
        """Throw away what is held. What was applied stays, and can no longer be undone."""
        if not self._store.folder.exists():
            raise self._no_changes_error()
        remove(self.run, even_if_damaged=True)

    def _no_changes_error(self) -> SandboxError:
        if (holder := self._store.holder().run) != self.run:
            return SandboxError(f"the changes of run {self.run} have moved to run {holder}, which resumed it")
        return SandboxError(
            f"run {self.run} holds no changes: it made none, ran in place, or they were applied or discarded"
        )

    @contextmanager
    def _locked(self) -> Iterator[Manifest]:
        if not self._store.exists():
            raise self._no_changes_error()
        with explain_os_errors(f"read the changes of run {self.run}"), self._store.locked():
            yield collect_changes(self._store)

    @contextmanager
    def _reading(self) -> Iterator[tuple[Manifest, BlobStore]]:
        """The changes, and a place for temporary blobs. While the store is locked, as by a live run, a snapshot."""
        store = self._store
        if not store.exists():
            yield Manifest([]), store.blobs
            return
        with ExitStack() as stack, explain_os_errors(f"read the changes of run {self.run}"):
            manifest = None
            with suppress(BusyError):
                manifest = stack.enter_context(self._locked())
            if manifest and not manifest.pending:
                yield manifest, store.blobs
                return
            temporary = stack.enter_context(tempfile.TemporaryDirectory(dir=store.folder, prefix="look-"))
            blobs = BlobStore(Path(temporary, "blobs"), fallback=store.blobs.folder)
            if not manifest:
                stored = store.load()
                manifest = replace(read_layers(store, stored, blobs, ended=False), layers=stored.layers)
            yield manifest, blobs

    @contextmanager
    def _classified(self, manifest: Manifest, blobs: BlobStore) -> Iterator[ClassifiedChanges]:
        if not manifest.pending:
            raise self._no_changes_error()
        with ClassifiedChanges(manifest, manifest.pending, blobs) as classified:
            workspace = classified.workspace
            if os.path.realpath(workspace) != workspace or not os.path.isdir(workspace):
                raise SandboxError(f"the workspace {workspace} has been moved or removed; put it back first")
            classify(classified)
            yield classified

    @contextmanager
    def _overview(self, paths: tuple[PathName, ...]) -> Iterator[Overview]:
        with self._reading() as (manifest, blobs), self._classified(manifest, blobs) as classified:
            yield Overview(classified, selection.resolve(paths, classified), is_live=bool(manifest.layers))


def _reported_paths(changes: list[Change], classified: ClassifiedChanges) -> tuple[str, ...]:
    """The files and refs among `changes`, without folders and git's internal data."""
    reported = (
        c
        for c in changes
        if c.kinds == {"ref"}
        or (reflog.is_stash(c.path) and reflog.stash_ref(c.path) not in classified.changes)
        or not (classified.roles[c.path] not in (None, "other") or c.kinds == {"folder"})
    )
    return tuple(classified.display_path(change.path) for change in reported)

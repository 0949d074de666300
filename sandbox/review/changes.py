"""The public face of review: look at a run's held changes, apply them, take that back, or throw them away."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandbox.audit import runs
from sandbox.review import apply, render, selection, store
from sandbox.review.blobs import Blobs
from sandbox.review.classify import Assessment
from sandbox.review.collect import collect_changes, read_layers
from sandbox.review.entries import Change
from sandbox.review.overview import Overview
from sandbox.review.store import BusyError, ChangeStore, Manifest, explained
from sandbox.util.errors import SandboxError

PathName = str | os.PathLike[str]


@dataclass(frozen=True, slots=True)
class Applied:
    paths: tuple[str, ...]  # Files, and refs such as `.git/refs/heads/main`.
    held_back: dict[str, str]  # Each flagged path that was left out, with the reason.


class Changes:
    """The changes of a run under review. `run` is an id, the start of one, or `last`.

    It is true while something waits to be applied. While the run lives, its changes can only be looked at.
    Paths start at the workspace.
    """

    def __init__(self, run: str) -> None:
        is_id = run.isascii() and run.isalnum() and ChangeStore(run).exists()
        self.run = run if is_id or runs.record_path(run).is_file() else runs.find(run, Path.cwd())
        self._shelf = ChangeStore(self.run)

    def __repr__(self) -> str:
        return f"Changes({self.run!r})"

    def __bool__(self) -> bool:
        with self._looking() as (manifest, _):
            return bool(manifest.pending)

    def summary(self, *paths: PathName) -> dict[str, Any]:
        """What `sandbox diff --json` prints."""
        with self._overview(paths) as overview:
            return {"v": 1, "run": self.run, **overview.data()}

    def diff(self, *paths: PathName, stat: bool = False, colour: bool = False) -> str:
        """What `sandbox diff` prints: the summary and, unless `stat`, a unified diff. It is safe to print."""
        with self._overview(paths) as overview:
            lines = list(render.summary(self.run, overview.data()))
            if not stat and (body := list(render.coloured(overview.lines()))):
                lines += [("", ""), *body]
            return "".join(render.render(lines, colour))

    def patch(self, *paths: PathName) -> bytes:
        """A patch for `git apply`. It has the flagged files too, but no commits and no ignored folders."""
        with self._overview(paths) as overview:
            return "".join(f"{line}\n" for line in overview.patch()).encode()

    def apply(self, *paths: PathName, flagged: bool = False, overwrite: bool = False) -> Applied:
        """Apply all the changes, or those at `paths`. On a conflict nothing is applied, unless `overwrite`.

        A flagged path is applied only if it is named itself, or if `flagged` is true.
        """
        with self._owning() as manifest:
            if any(change.stage == "undoing" for change in manifest.changes):
                raise SandboxError(f"an undo was cut short; finish it with `sandbox apply --undo {self.run}`")
            with self._assessed(manifest, self._shelf.blobs) as found:
                chosen, held_back = selection.select(found, selection.resolve(paths, found), flagged)
                if chosen:
                    apply.apply(self._shelf, manifest, found, chosen, overwrite)
                flags = (found.flags[change.path] for change in held_back)
                return Applied(_told(chosen, found), {found.shown(flag.top): flag.why for flag in flags})

    def undo(self, *paths: PathName) -> tuple[str, ...]:
        """Restore what `apply` replaced, and hold those changes again. Gives the paths restored."""
        with self._owning() as manifest:
            if not (made := [change.reversed() for change in manifest.changes if change.stage != "held"]):
                raise SandboxError(f"nothing of run {self.run} has been applied, so there is nothing to undo")
            with Assessment(manifest.roots, made, self._shelf.blobs) as found:
                chosen, _ = selection.select(found, selection.resolve(paths, found), flagged=True)
                apply.undo(self._shelf, manifest, found, chosen)
                return _told(chosen, found)

    def discard(self) -> None:
        """Throw away what is held. What was applied stays, and can no longer be undone."""
        if not self._shelf.folder.exists():
            raise self._nothing()
        try:
            interrupted = self._shelf.load().interrupted
        except (SandboxError, OSError):
            interrupted = False
        if interrupted:
            raise SandboxError(
                f"run {self.run} is half applied, and holds the only copy of the files that it replaced\n"
                f"first finish with `sandbox apply {self.run}`, or take it back with --undo"
            )
        store.remove(self.run)

    def _nothing(self) -> SandboxError:
        return SandboxError(
            f"run {self.run} holds no changes: it made none, ran in place, or they were applied or discarded"
        )

    @contextmanager
    def _owning(self) -> Iterator[Manifest]:
        if not self._shelf.exists():
            raise self._nothing()
        with explained(f"read the changes of run {self.run}"), self._shelf.locked():
            yield collect_changes(self._shelf)

    @contextmanager
    def _looking(self) -> Iterator[tuple[Manifest, Blobs]]:
        shelf = self._shelf
        with ExitStack() as stack, explained(f"read the changes of run {self.run}"):
            try:
                manifest = stack.enter_context(self._owning()) if shelf.exists() else Manifest([])
                blobs = shelf.blobs
            except BusyError:
                scratch = stack.enter_context(tempfile.TemporaryDirectory(dir=shelf.folder, prefix="look-"))
                blobs = Blobs(Path(scratch, "blobs"), also=shelf.blobs.folder)
                manifest = read_layers(shelf, shelf.load(), blobs, ended=False)
            yield manifest, blobs

    @contextmanager
    def _assessed(self, manifest: Manifest, blobs: Blobs) -> Iterator[Assessment]:
        if not manifest.pending:
            raise self._nothing()
        with Assessment(manifest.roots, manifest.pending, blobs) as found:
            if os.path.realpath(found.workspace) != found.workspace or not os.path.isdir(found.workspace):
                raise SandboxError(
                    f"the workspace {found.workspace} has been moved or removed; put it back first"
                )
            found.examine()
            yield found

    @contextmanager
    def _overview(self, paths: tuple[PathName, ...]) -> Iterator[Overview]:
        with self._looking() as (manifest, blobs), self._assessed(manifest, blobs) as found:
            yield Overview(found, selection.resolve(paths, found))


def _told(changes: list[Change], found: Assessment) -> tuple[str, ...]:
    told = (
        c
        for c in changes
        if c.kinds == {"ref"} or not (found.roles[c.path] not in (None, "other") or c.kinds == {"folder"})
    )
    return tuple(found.shown(change.path) for change in told)

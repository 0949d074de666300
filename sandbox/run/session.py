"""One run from start to end: the policy in force, its record, its cell, and the tidying afterwards."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from sandbox.audit import runs
from sandbox.audit.journal import Journal
from sandbox.audit.record import RecordError
from sandbox.backends import choice
from sandbox.backends.base import Backend, Cell, Context, Job, OverlayError, Plan, Spec
from sandbox.backends.janitor import Janitor
from sandbox.egress.questions import Ask
from sandbox.egress.refusals import Blocked
from sandbox.egress.sidecar import Sidecar
from sandbox.errors import SandboxError, UnavailableError
from sandbox.policy.ceiling import Ceiling
from sandbox.policy.models import Policy
from sandbox.run import leftovers
from sandbox.run.reactor import Reactor
from sandbox.text import say
from sandbox.view import sweep
from sandbox.view.build import build_view, real_workspace

if TYPE_CHECKING:
    from sandbox.review.holding import Holding


@dataclass(frozen=True)
class Setup:
    policy: Policy
    workspace: str | Path
    command: tuple[str, ...] = ()  # For the record.
    ask: Ask | None = None
    environ: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    resume: str | None = None  # An earlier run whose held changes this one takes over.


class Session:
    """Making one checks the policy and starts nothing. `open` and `close` belong to the reactor's thread."""

    cell: Cell
    journal: Journal

    def __init__(self, setup: Setup) -> None:
        self.setup, self.run = setup, runs.new_id()
        self.workspace = real_workspace(setup.workspace)
        self.policy = Ceiling.load().apply(setup.policy, self.workspace)
        self.view = self._in_place = build_view(self.policy.filesystem, self.workspace, setup.environ)
        self.sidecar = Sidecar(self.policy, self.run, self.view, setup.environ, setup.ask)
        self.backend = choice.candidates(self.policy.backend, self.policy.image)[0]
        self.holding: Holding | None = None
        self.blocked: list[Blocked] = []  # These are complete once it is closed.
        self.warnings: list[str] = []
        self.failure: str | None = None  # Why it had to be stopped.
        self.on_failure: Callable[[], object] = lambda: None
        self._early: list[tuple[str, str]] | None = []  # Notes that must wait for the record's first event.
        self._quarantined: list[str] = []
        self._cleanup = ExitStack()

    def describe(self) -> str:
        return self._with_backend(lambda backend: self._plan(backend, overlay=True).describe())

    def open(self, reactor: Reactor, only: Job | None = None) -> None:
        self._began = time.monotonic()
        self.journal = Journal(self.run, self.policy, self.workspace, self.sidecar.secrets)
        self._janitor = Janitor()
        self._cleanup.callback(self._janitor.dismiss)
        self._cleanup.callback(self.sidecar.close)
        context = Context(reactor, self.journal.record, self._janitor, self._note, self.warn, self._abort)
        try:
            try:
                self._with_backend(lambda backend: self._launch(backend, context, only))
            finally:
                self.journal.start(self.setup.command, self.backend)
            if (
                os.getuid() == 0
                and self.workspace.stat().st_uid
                and not self.workspace.stat().st_mode & 0o002
            ):
                self.warn(
                    "the workspace is another user's, and root has no special rights inside; run as that user"
                )
            early, self._early = self._early, None
            for path, action in early or ():
                self.journal.record.write("guard", path=path, action=action)
        except BaseException as error:
            self.close(error=str(error) or type(error).__name__)
            raise

    def close(self, **outcome: object) -> None:
        """End every process, tidy up and close the record."""
        try:
            self._cleanup.close()
        finally:
            outcome = {"exit_code": None, "signal": None, "timed_out": False, "error": self.failure} | outcome
            duration = round(time.monotonic() - self._began, 6)
            try:
                self.journal.end(**outcome, duration=duration, quarantined=self._quarantined)
            except RecordError as error:
                self.warn(f"the record could not be closed: {error}")

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def _with_backend[T](self, use: Callable[[Backend], T]) -> T:
        reasons: dict[str, str] = {}
        for name in choice.candidates(self.policy.backend, self.policy.image):
            try:
                backend = choice.load(name)(self._in_place, self.setup.environ)
                self.backend = name
                result = use(backend)
            except UnavailableError as error:
                reasons[name] = str(error)
                continue
            for other, reason in reasons.items():
                say(
                    f"using Docker, as {other} cannot work here ({reason.splitlines()[0]}); see `sandbox doctor`"
                )
            return result
        raise UnavailableError("\n".join(f"{name} cannot work here: {why}" for name, why in reasons.items()))

    def _plan(self, backend: Backend, *, overlay: bool) -> Plan:
        overlays: Mapping[str, tuple[str, str]] = {}
        if self.policy.filesystem.review:
            from sandbox.review.holding import Holding

            overlay = overlay and backend.overlays
            self.holding = Holding(self._in_place, self.run, overlay=overlay, resume=self.setup.resume)
            self.view, overlays = self.holding.view, self.holding.overlays
        return backend.plan(
            Spec(self.run, self.policy, self.view, overlays, self.setup.environ, self.sidecar)
        )

    def _launch(self, backend: Backend, context: Context, only: Job | None, *, overlay: bool = True) -> None:
        plan, view = self._plan(backend, overlay=overlay), self.view
        try:
            with ExitStack() as undo:
                if self.holding:
                    self.holding.prepare()
                    undo.callback(self.holding.finish)
                before = sweep.baseline(view.roots, view.lifted, view.inventory, view.guarded)
                context.janitor.note(leftovers.after_kill, vars(before), self.run)
                self.cell = plan.launch(context, only)
                undo.callback(self._sweep, before)
                undo.callback(self.cell.close)
                undo.callback(self._collect_refusals)
                context.janitor.start()
                self._cleanup.enter_context(undo.pop_all())
        except OverlayError:
            if not overlay:
                raise
            self._launch(backend, context, only, overlay=False)

    def _collect_refusals(self) -> None:
        with suppress(SandboxError):
            self.blocked = self.sidecar.blocked()

    def _sweep(self, before: sweep.Baseline) -> None:
        left = sweep.sweep(before, self.run, self.view.surveys)
        self._quarantined = list(left.quarantined)
        for message in leftovers.messages(left, str(self.workspace)):
            self.warn(message)

    def _note(self, path: str, action: str) -> None:
        if self._early is not None:
            self._early.append((path, action))
            return
        with suppress(RecordError):  # A full disk must not stop the guarding.
            self.journal.record.write("guard", path=path, action=action)

    def _abort(self, reason: str) -> None:
        if self.failure is None:
            self.failure = f"the run was stopped: {reason}"
            self.on_failure()

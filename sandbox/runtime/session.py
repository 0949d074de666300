"""`Session` owns one run: its effective policy, audit log, proxy and sandbox instance, and the cleanup after it."""

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING

from sandbox.audit import runs
from sandbox.audit.run_log import RunLog
from sandbox.backends import registry
from sandbox.backends.base import (
    Backend,
    Capabilities,
    ExecSpec,
    Instance,
    OverlayError,
    RunContext,
    SandboxSpec,
)
from sandbox.backends.cleanup import CleanupWatchdog
from sandbox.backends.guest_files import GUEST_FOLDER
from sandbox.discovery import known_credentials
from sandbox.discovery.effective import effective_policy
from sandbox.egress import nss
from sandbox.egress.blocked import Blocked
from sandbox.egress.capture_file import CaptureFile
from sandbox.egress.placeholders import Placeholders
from sandbox.egress.proxy_manager import ProxyManager
from sandbox.filesystem import leftovers, quarantine
from sandbox.filesystem.changed_files import ChangedFiles
from sandbox.filesystem.grants import check_cwd, real_workspace
from sandbox.filesystem.kept_home import KeptHome, placeholders_file
from sandbox.filesystem.mounts import check_count
from sandbox.filesystem.plan import MountPlan, build_mount_plan
from sandbox.filesystem.user_settings import UserSettings
from sandbox.policy import layers, taint_store
from sandbox.policy.models import Policy
from sandbox.policy.system_policy import SystemPolicy
from sandbox.runtime import hints, kept_root, post_run_scan
from sandbox.runtime.disk import DiskWatch
from sandbox.runtime.git_notices import GitWatcher
from sandbox.runtime.private_folders import RunFolders
from sandbox.runtime.run_config import RunConfig
from sandbox.util.errors import AuditLogError, PolicyError, SandboxError, UnavailableError
from sandbox.util.eventloop import EventLoop
from sandbox.util.pathnames import link_target
from sandbox.util.text import say

if TYPE_CHECKING:
    from sandbox.review.staged_workspace import StagedWorkspace


_CHECKPOINT_SECONDS = 60


class Session:
    """The constructor applies the system policy and builds the mount plan, but starts nothing.

    Call `open` and `close` in the event loop's thread.
    """

    baseline: quarantine.Baseline
    disk: DiskWatch
    instance: Instance
    run_log: RunLog
    settings: UserSettings

    def __init__(self, run_config: RunConfig, own_home: KeptHome | None = None) -> None:
        self.run_config, self.run, self._own_home = run_config, runs.new_id(), own_home
        self.workspace = real_workspace(run_config.workspace)
        self.cwd = run_config.cwd or self.workspace  # Where commands start.
        has_kept_home = own_home or run_config.policy.filesystem.keep_home
        placeholders = Placeholders(
            placeholders_file(self.workspace, run_config.policy) if has_kept_home else None
        )
        self._effective = effective_policy(
            run_config.policy, self.workspace, run_config.environ, placeholders.get, run_config.command
        )
        self.policy = self._effective.policy
        name = self.policy.network.capture
        self._capture = CaptureFile(name, self.workspace, self.run) if name else None
        self.mount_plan = self._in_place_plan = self.plan_mounts()
        check_cwd(str(self.cwd), self.mount_plan.mounts)
        self.proxy = ProxyManager(
            self.policy,
            self.run,
            self.mount_plan,
            {**run_config.environ, **self._effective.secret_values(run_config.environ)},
            run_config.ask,
            is_updatable=run_config.is_updatable,
            ca=run_config.ca,
            placeholders=placeholders,
            scopes=self._effective.found.scopes,
        )
        self.backend = registry.candidates(self.policy.backend, self.policy.image)[0]
        self.capabilities = Capabilities()
        self.staged: StagedWorkspace | None = None
        self.blocked: list[Blocked] = []  # This and `warnings` are complete after `close`.
        self.warnings = list(
            dict.fromkeys((*self.mount_plan.warnings, *self._effective.found.settings.warnings))
        )
        # These matter less than warnings, and `--quiet` drops them.
        self.notices = list(self._effective.found.notices)
        self.failure: str | None = None  # Why the run was aborted.
        self.ends_with_process = False  # Whether the process exits after this run.
        self.on_failure: Callable[[], object] = lambda: None
        # `guard` events that must wait until the audit log has its `start` event.
        self._pending_guard_events: list[tuple[str, str]] | None = []
        self._image_digest: str | None = None
        self._quarantined: list[str] = []
        self._changed: dict[str, object] = {}  # Fields of the `end` event.
        self._commands: list[Sequence[str]] = [run_config.command]
        self._cleanup = ExitStack()

    @property
    def timeout(self) -> float | None:
        return self.policy.limits.timeout

    def plan_mounts(self) -> MountPlan:
        """For the host as it is now, and with the workspace in place."""
        capture = self._capture
        mount_plan = build_mount_plan(
            self.policy.filesystem,
            self.workspace,
            self.run_config.environ,
            self.policy,
            self.run_config.command,
            capture.path if capture and not capture.is_linked else None,
            None
            if self.policy.filesystem.writable_root
            else self._own_home,  # There home is part of the root.
        )
        if capture and capture.is_linked and mount_plan.mounts.at(capture.path):
            mount_plan.mounts.remove(capture.path)  # It would hide the capture that the symlink replaces.
        return self._effective.added_to(mount_plan)

    def describe(self) -> str:
        """The plan that `--dry-run` prints."""
        plan = self._with_backend(lambda backend: backend.plan(self._spec(backend, overlay=True)).describe())
        plan += (
            "\nnetwork: what no rule allows goes through, marked as observed" * self.policy.network.observe
        )
        plan += f"\nproject: {self.workspace}, starting in {self.cwd}" * (self.cwd != self.workspace)
        return f"{plan}\n{layers.summary(self.policy)}"

    def fetch_image(self) -> None:
        """`open` would do it too. Here, Ctrl-C or a failure leaves nothing to clean up."""
        if self.policy.image:
            where = self._in_place_plan, self.run_config.environ
            with suppress(UnavailableError, PolicyError):  # `open` meets it again, and puts it on record.
                self._image_digest = self._with_backend(lambda backend: backend.fetch(self.policy, *where))

    def open(
        self, loop: EventLoop, single_command: ExecSpec | None = None, *, lock: int | None = None
    ) -> None:
        """Open the audit log and start the sandbox. See `Plan.launch` and `CleanupWatchdog` for the arguments."""
        self._start_time = time.monotonic()
        self._loop, self._loop_thread = loop, threading.get_ident()
        known = [*self.proxy.secrets, *known_credentials.of_policy(self.policy, self.run_config.environ)]
        self.run_log = RunLog(self.run, self.policy, self.workspace, known, self.cwd)
        self._watchdog = CleanupWatchdog(lock)
        self._cleanup.callback(self._watchdog.cancel)
        self._cleanup.callback(self._close_capture)
        self._cleanup.callback(lambda: self.notices.extend(self.proxy.notices()))
        self._cleanup.callback(self.proxy.close)
        attach = partial(self.proxy.attach, loop, self.run_log.audit_log)
        log_event = self.run_log.audit_log.write
        context = RunContext(
            loop,
            self._watchdog,
            self._log_guard,
            self.warn,
            self.abort,
            attach,
            log_event,
            self.run_log.prepare,
        )
        names = {key: value for key in ("name", "forked_from") if (value := getattr(self.run_config, key))}
        names |= {"labels": self.policy.audit.labels} if self.policy.audit.labels else {}
        names |= {"found": self._effective.added} if self._effective.added else {}
        try:
            try:
                if self._capture:
                    self._capture.open()
                self._with_backend(lambda backend: self._launch(backend, context, single_command))
                names |= {"image_digest": image.digest} if (image := self.instance.image) else {}
            finally:
                self.run_log.start(self.run_config.command, self.backend, self._grants(), **names)
            if (
                os.getuid() == 0
                and self.workspace.stat().st_uid
                and not self.workspace.stat().st_mode & 0o002
            ):
                self.warn(
                    "the workspace is another user's, and root has no special rights inside; run as that user"
                )
            pending, self._pending_guard_events = self._pending_guard_events, None
            for path, action in pending or ():
                self.run_log.audit_log.write("guard", path=path, action=action)
            self.disk.check_start(kept.files if (kept := self.mount_plan.kept_home) else None)
            self.disk.resume()
            self.proxy.begin(self.warn, self._capture)
            if not self.run_config.name:  # That has `Upkeep`, which needs no timer while it is idle.
                self._sign_at_intervals(loop)
        except BaseException as error:
            self.close(error=str(error) or type(error).__name__)
            raise

    def close(self, **outcome: object) -> None:
        """Kill every process, run the quarantine scan and close the audit log."""
        try:
            self._cleanup.close()
        finally:
            outcome = {"exit_code": None, "signal": None, "timed_out": False, "error": None} | outcome
            outcome["error"] = outcome["error"] or self.failure
            duration = round(time.monotonic() - self._start_time, 6)
            try:
                self.run_log.end(**outcome, duration=duration, quarantined=self._quarantined, **self._changed)
            except AuditLogError as error:
                self.warn(f"the record could not be closed: {error}")
            if self.policy.audit.model_fields_set & {"retention", "backlog"}:
                from sandbox.runtime import auto_prune

                self.warn(*auto_prune.after_run(self.policy.audit))

    def check_user(self, user: str) -> None:
        """For a command that is to run as another user than the policy's."""
        if not self.capabilities.images:
            raise PolicyError(f"{self.backend} has only the user who started it")
        SystemPolicy.load().apply(Policy(user=user), self.workspace)

    def log_command(self, argv: Sequence[str], user: str | None = None) -> None:
        """For each command of a sandbox that runs several."""
        self.run_log.audit_log.write("command", argv=argv, **({"as_user": user} if user else {}))
        if leftovers.words_of_moves(argv):
            self._commands.append(argv)

    def redact(self, values: Sequence[str]) -> None:
        """Keep these out of every later event, the proxy's too."""
        if self.run_log.audit_log.redactor.add(values):
            self.proxy.update_redaction()

    def warn(self, *messages: str) -> None:
        self.warnings += (message for message in dict.fromkeys(messages) if message not in self.warnings)

    def check_limits(self, *, is_last: bool = False) -> list[str]:
        """After a command. Returns the warnings of limits that were met since the last call."""
        self.disk.check(exactly=is_last)
        met = dict(self.instance.limits.newly_met() if self.instance.limits else ())
        for flag in met:
            self._log_guard(flag, "reached")
        self.warn(*met.values())
        return list(met.values())

    def quarantine_scan(self, is_news: Callable[[str], bool] = bool) -> quarantine.QuarantineResult:
        """Every process in the sandbox must be dead. `is_news` chooses among the files that are only reported."""
        self.instance.reclaim_files()
        if self.run_config.name and post_run_scan.is_idle(self.run):
            result = quarantine.quarantine_new_metadata(quarantine.Baseline.empty(), self.run)
        else:
            result = quarantine.quarantine_new_metadata(self.baseline, self.run, self.mount_plan.scanners)
        result.reported = list(filter(is_news, result.reported))
        self._quarantined += result.quarantined
        self.warn(*post_run_scan.messages(result, str(self.workspace)))
        return result

    def _sign_at_intervals(self, loop: EventLoop) -> None:
        def sign() -> None:
            self.run_log.checkpoint()
            self._sign_at_intervals(loop)

        loop.later(_CHECKPOINT_SECONDS, sign)

    def _with_backend[T](self, use: Callable[[Backend], T]) -> T:
        """Call `use` with the first backend that is available. If none is, raise: nothing runs unconfined."""
        reasons: dict[str, str] = {}
        for name in registry.candidates(self.policy.backend, self.policy.image):
            try:
                backend = registry.load(name)(self._in_place_plan, self.run_config.environ)
                self.backend, self.capabilities = name, backend.capabilities_for(self.policy)
                backend.check(self.policy)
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

    def _spec(self, backend: Backend, *, overlay: bool) -> SandboxSpec:
        overlays: Mapping[str, tuple[str, str]] = {}
        borrowed: dict[str, int] = {}
        if self.run_config.view_of:
            from sandbox.review import live_view

            run, pid = self.run_config.view_of
            self.mount_plan, folders = live_view.redirect(self._in_place_plan, run)
            borrowed = dict.fromkeys(folders, pid)
        elif self.policy.filesystem.review:
            from sandbox.review.staged_workspace import StagedWorkspace

            overlay = overlay and backend.overlays
            self.staged = StagedWorkspace(
                self._in_place_plan, self.run, overlay=overlay, resume=self.run_config.resume
            )
            self.mount_plan, overlays = self.staged.mount_plan, self.staged.overlays
            if (holder := self.staged.resumed) not in (earlier := self.run_config.resume, self.run):
                self.warn(
                    f"the changes of run {earlier} had moved to run {holder}, so this went on from those"
                )
        check_count(len(self.mount_plan.mounts))
        name, environ = self.run_config.name, self.run_config.environ
        root = kept_root.folder(name, backend.name, self.policy) if name else None
        if (
            self.run_config.resume
            and self.policy.filesystem.writable_root
            and not (root and os.path.isdir(root))
        ):
            self.warn(
                "the earlier run's changes to the root were not resumed\n"
                "only a named sandbox keeps those, for `sandbox up NAME` and `sandbox fork`"
            )
        return SandboxSpec(
            self.run,
            self.policy,
            self.mount_plan,
            overlays,
            environ,
            self.proxy,
            borrowed,
            root,
            self._image_digest,
        )

    def _launch(
        self, backend: Backend, context: RunContext, single_command: ExecSpec | None, *, overlay: bool = True
    ) -> None:
        spec = self._spec(backend, overlay=overlay)
        plan, mount_plan = backend.plan(spec), self.mount_plan
        self.settings = mount_plan.user_settings(host_tools=self.capabilities.host_tools)
        # A kept home always has it, since another run that uses the home may have a CA.
        may_have_ca = self.proxy.allows_traffic or self.run_config.is_updatable or mount_plan.kept_home
        if self.capabilities.mounts and may_have_ca:
            self.settings |= UserSettings(files=nss.home_files(GUEST_FOLDER))
        if self.policy.filesystem.host_caches and not self.capabilities.layers:
            self.settings.warnings.append(
                "the host's caches were not used, since only bubblewrap can show them, and not to an image"
            )
        try:
            with ExitStack() as cleanup:
                if self.staged:
                    self.staged.prepare()
                    cleanup.callback(self.staged.finish)
                folders = RunFolders(
                    spec,
                    self.settings.files,
                    self._commands,
                    context,
                    self.notices.append,
                    cleanup,
                    program_files=self._effective.found.home_files,
                    before_exit=self.ends_with_process,
                    is_interactive=self.run_config.is_interactive,
                )
                self.baseline = baseline = quarantine.baseline(mount_plan)
                git_watcher = GitWatcher(spec, host_tools=self.capabilities.host_tools)
                periods = taint_store.begin_periods(mount_plan.writable_paths)
                context.watchdog.add(taint_store.end_periods, periods)
                context.watchdog.add(post_run_scan.after_kill, vars(baseline), self.run)
                folders.rescue_after_kill()
                changed = None if self.staged else ChangedFiles(str(self.workspace))
                try:
                    self.instance = plan.launch(context, single_command)
                except BaseException:
                    taint_store.end_periods(periods)
                    raise
                # These run in reverse order, so no process is left to race with the quarantine scan. The periods end
                # last, since the scan touches what the sandbox wrote, and not at all if the clean-up fails.
                cleanup.push(lambda error, *_: None if error else taint_store.end_periods(periods))
                cleanup.callback(lambda: self.warn(*self.settings.warnings, *git_watcher.warnings()))
                if self.run_config.name:
                    cleanup.callback(post_run_scan.forget, self.run)
                cleanup.callback(self.quarantine_scan)
                cleanup.callback(folders.rescue)
                if changed:
                    cleanup.callback(lambda: self._changed.update(changed.fields()))
                cleanup.callback(self.instance.close)
                if self.policy.filesystem.writable_root and not spec.kept_root and self.ends_with_process:
                    self.notices.append(
                        "the changes to the root end with this run\nto keep them, work in a named sandbox: sandbox up"
                    )
                cleanup.callback(self._collect_blocked)
                staged, outside = self.staged, dict.fromkeys(self.instance.scratch_folders, 0)
                self.disk = folders.disk_watch(
                    outside | (staged.layer_folders() if staged else {}), staged.held_roots if staged else ()
                )
                self.disk.root_size = self.instance.root_size
                cleanup.callback(self.disk.pause)
                cleanup.callback(self.check_limits, is_last=True)
                # By default a user has only 128 inotify instances, which many sandboxes would use up.
                if self.ends_with_process:
                    hints.name_blank_files_if_read(self, cleanup)
                self._cleanup.enter_context(cleanup.pop_all())
        except OverlayError:
            if not overlay:
                raise
            self._launch(backend, context, single_command, overlay=False)

    def _grants(self) -> dict[str, list[str]]:
        """Every path of the host that the sandbox is given, whether the user asked for it or not."""
        grants: dict[str, list[str]] = {"read": [], "write": [], "sockets": []}
        capabilities = self.capabilities
        roles = (
            "workspace",
            "grant",
            "socket",
            *(("system", "toolchain") if capabilities.host_tools else ()),
            *(("cache",) if capabilities.layers else ()),
        )
        for mount in self._in_place_plan.mounts:
            if mount.from_host and (mount.role in roles or mount.path == str(self.workspace)):
                grants["sockets" if mount.role == "socket" else mount.access].append(mount.path)
        return grants

    def _close_capture(self) -> None:
        if self._capture and (fields := self._capture.close()):
            path, real = self._capture.path, self._capture.real_path
            if self._capture.is_linked and link_target(path) == real:
                self.notices.append(
                    f"{path} is a symlink to {real}, since another running sandbox can reach it"
                )
            elif self._capture.is_linked:
                self.warn(f"{path} was replaced during the run; the capture is {real}")
            with suppress(AuditLogError):  # The `end` event fails too, and that is reported.
                self.run_log.audit_log.write("capture", **fields)

    def _collect_blocked(self) -> None:
        with suppress(SandboxError):
            self.blocked = self.proxy.blocked()

    def _log_guard(self, path: str, action: str) -> None:
        if self._pending_guard_events is not None:
            self._pending_guard_events.append((path, action))
            return
        with suppress(AuditLogError):  # A full disk must not stop paths from being protected.
            self.run_log.audit_log.write("guard", path=path, action=action)

    def abort(self, reason: str) -> None:
        """From any thread. `failure` is set at once, so that what breaks next is reported with its cause."""
        if self.failure is None:
            self.failure = f"the run was stopped: {reason}"
            if threading.get_ident() == self._loop_thread:
                self.on_failure()
            else:
                self._loop.soon(lambda: self.on_failure())

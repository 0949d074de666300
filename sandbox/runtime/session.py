"""`Session` owns one run: its effective policy, audit log, proxy and sandbox instance, and the cleanup after it."""

import os
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from sandbox.audit import runs
from sandbox.audit.run_log import RunLog
from sandbox.audit.writer import AuditLogError
from sandbox.backends import registry
from sandbox.backends.base import Backend, ExecSpec, Instance, OverlayError, RunContext, SandboxSpec
from sandbox.backends.cleanup import CleanupWatchdog
from sandbox.egress.approvals import Ask
from sandbox.egress.blocked import Blocked
from sandbox.egress.capture_file import CaptureFile
from sandbox.egress.proxy_manager import ProxyManager
from sandbox.filesystem import leftovers, quarantine
from sandbox.filesystem.grants import check_cwd, real_workspace
from sandbox.filesystem.mounts import check_count
from sandbox.filesystem.plan import build_mount_plan
from sandbox.filesystem.user_settings import UserSettings
from sandbox.policy import taint_store
from sandbox.policy.models import Policy
from sandbox.policy.system_policy import SystemPolicy
from sandbox.runtime import post_run_scan
from sandbox.runtime.git_notices import GitWatcher
from sandbox.runtime.private_folders import RunFolders
from sandbox.util.errors import SandboxError, UnavailableError
from sandbox.util.eventloop import EventLoop
from sandbox.util.pathnames import link_target
from sandbox.util.text import listing, say

if TYPE_CHECKING:
    from sandbox.review.staged_workspace import StagedWorkspace


@dataclass(frozen=True)
class RunConfig:
    """The settings for a run, before the system policy is applied."""

    policy: Policy
    workspace: str | Path
    command: tuple[str, ...] = ()  # Only for the audit log.
    ask: Ask | None = None
    environ: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    resume: str | None = None  # An earlier run whose held changes this one takes over.
    cwd: Path | None = None  # The real path of the folder in the workspace where commands start.
    is_interactive: bool = False  # Whether a person types the commands.


class Session:
    """The constructor applies the system policy and builds the mount plan, but starts nothing.

    Call `open` and `close` in the event loop's thread.
    """

    instance: Instance
    run_log: RunLog
    settings: UserSettings

    def __init__(self, run_config: RunConfig) -> None:
        self.run_config, self.run = run_config, runs.new_id()
        self.workspace = real_workspace(run_config.workspace)
        self.cwd = run_config.cwd or self.workspace  # Where commands start.
        self.policy = SystemPolicy.load().apply(run_config.policy, self.workspace)
        name = self.policy.network.capture
        self._capture = CaptureFile(name, self.workspace, self.run) if name else None
        self.mount_plan = self._in_place_plan = build_mount_plan(
            self.policy.filesystem,
            self.workspace,
            run_config.environ,
            self.policy,
            run_config.command,
            self._capture.path if self._capture and not self._capture.is_linked else None,
        )
        if self._capture and self._capture.is_linked and self.mount_plan.mounts.at(self._capture.path):
            # It would hide the capture that the symlink replaces.
            self.mount_plan.mounts.remove(self._capture.path)
        check_cwd(str(self.cwd), self.mount_plan.mounts)
        self.proxy = ProxyManager(self.policy, self.run, self.mount_plan, run_config.environ, run_config.ask)
        self.backend = registry.candidates(self.policy.backend, self.policy.image)[0]
        self.staged: StagedWorkspace | None = None
        self.blocked: list[Blocked] = []  # This and `warnings` are complete after `close`.
        self.warnings = list(self.mount_plan.warnings)
        self.notices: list[str] = []  # These matter less than warnings, and `--quiet` drops them.
        self.failure: str | None = None  # Why the run was aborted.
        self.ends_with_process = False  # Whether the process exits after this run.
        self.on_failure: Callable[[], object] = lambda: None
        # `guard` events that must wait until the audit log has its `start` event.
        self._pending_guard_events: list[tuple[str, str]] | None = []
        self._quarantined: list[str] = []
        self._commands: list[Sequence[str]] = [run_config.command]
        self._cleanup = ExitStack()

    def describe(self) -> str:
        """The plan that `--dry-run` prints."""
        plan = self._with_backend(lambda backend: backend.plan(self._spec(backend, overlay=True)).describe())
        return plan + f"\nproject: {self.workspace}, starting in {self.cwd}" * (self.cwd != self.workspace)

    def open(self, loop: EventLoop, single_command: ExecSpec | None = None) -> None:
        """Open the audit log and start the sandbox. See `Plan.launch` for `single_command`."""
        self._start_time = time.monotonic()
        self.run_log = RunLog(self.run, self.policy, self.workspace, self.proxy.secrets, self.cwd)
        self._watchdog = CleanupWatchdog()
        self._cleanup.callback(self._watchdog.cancel)
        self._cleanup.callback(self._close_capture)
        self._cleanup.callback(self.proxy.close)
        context = RunContext(
            loop, self.run_log.audit_log, self._watchdog, self._log_guard, self.warn, self._abort
        )
        try:
            try:
                if self._capture:
                    self._capture.open()
                self._with_backend(lambda backend: self._launch(backend, context, single_command))
            finally:
                self.run_log.start(self.run_config.command, self.backend, self._grants())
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
            self.proxy.begin(self.warn, self._capture)
        except BaseException as error:
            self.close(error=str(error) or type(error).__name__)
            raise

    def close(self, **outcome: object) -> None:
        """Kill every process, run the quarantine scan and close the audit log."""
        try:
            self._cleanup.close()
        finally:
            outcome = {"exit_code": None, "signal": None, "timed_out": False, "error": self.failure} | outcome
            duration = round(time.monotonic() - self._start_time, 6)
            try:
                self.run_log.end(**outcome, duration=duration, quarantined=self._quarantined)
            except AuditLogError as error:
                self.warn(f"the record could not be closed: {error}")

    def log_command(self, argv: Sequence[str]) -> None:
        """For each command of a sandbox that runs several."""
        self.run_log.audit_log.write("command", argv=argv)
        if leftovers.words_of_moves(argv):
            self._commands.append(argv)

    def warn(self, *messages: str) -> None:
        self.warnings += (message for message in dict.fromkeys(messages) if message not in self.warnings)

    def _with_backend[T](self, use: Callable[[Backend], T]) -> T:
        """Call `use` with the first backend that is available. If none is, raise: nothing runs unconfined."""
        reasons: dict[str, str] = {}
        for name in registry.candidates(self.policy.backend, self.policy.image):
            try:
                backend = registry.load(name)(self._in_place_plan, self.run_config.environ)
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

    def _spec(self, backend: Backend, *, overlay: bool) -> SandboxSpec:
        overlays: Mapping[str, tuple[str, str]] = {}
        if self.policy.filesystem.review:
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
        return SandboxSpec(
            self.run, self.policy, self.mount_plan, overlays, self.run_config.environ, self.proxy
        )

    def _launch(
        self, backend: Backend, context: RunContext, single_command: ExecSpec | None, *, overlay: bool = True
    ) -> None:
        spec = self._spec(backend, overlay=overlay)
        plan, mount_plan = backend.plan(spec), self.mount_plan
        self.settings = mount_plan.user_settings(host_tools=self.backend != "docker")
        if self.policy.filesystem.host_caches and self.backend != "bubblewrap":
            self.settings.warnings.append(
                "the host's caches were not used, since only bubblewrap can show them"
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
                    before_exit=self.ends_with_process,
                    is_interactive=self.run_config.is_interactive,
                )
                baseline = quarantine.baseline(mount_plan)
                git_watcher = GitWatcher(spec, host_tools=self.backend != "docker")
                periods = taint_store.begin_periods(mount_plan.writable_paths)
                context.watchdog.queue(taint_store.end_periods, periods)
                context.watchdog.queue(post_run_scan.after_kill, vars(baseline), self.run)
                folders.queue_rescue_after_kill()
                try:
                    self.instance = plan.launch(context, single_command)
                except BaseException:
                    taint_store.end_periods(periods)
                    raise
                # These run in reverse order, so no process is left to race with the quarantine scan. The periods end
                # last, since the scan touches what the sandbox wrote, and not at all if the clean-up fails.
                cleanup.push(lambda error, *_: None if error else taint_store.end_periods(periods))
                cleanup.callback(lambda: self.warn(*self.settings.warnings, *git_watcher.warnings()))
                cleanup.callback(self._quarantine_scan, baseline)
                cleanup.callback(folders.rescue)
                cleanup.callback(self.instance.close)
                cleanup.callback(self._collect_blocked)
                # By default a user has only 128 inotify instances, which many sandboxes would use up.
                if self.ends_with_process:
                    self._name_blank_files_if_read(cleanup)
                context.watchdog.start()
                self._cleanup.enter_context(cleanup.pop_all())
        except OverlayError:
            if not overlay:
                raise
            self._launch(backend, context, single_command, overlay=False)

    def _name_blank_files_if_read(self, cleanup: ExitStack) -> None:
        if blank := [m.path for m in self.mount_plan.mounts if (m.access, m.role) == ("blank", "hidden")]:
            was_read = self.instance.watch_blank_files()
            flag = shlex.quote(os.path.relpath(blank[0], self.cwd)) if len(blank) == 1 else "FILE"
            notice = (
                f"the run read a hidden dotenv file, which is empty here: {listing(blank, str(self.workspace))}\n"
                f"to show it: --read {flag}"
            )
            cleanup.callback(lambda: self.notices.append(notice) if was_read() else None)

    def _grants(self) -> dict[str, list[str]]:
        """Every path of the host that the sandbox is given, whether the user asked for it or not."""
        grants: dict[str, list[str]] = {"read": [], "write": [], "sockets": []}
        # A container has its image's programs, and not the host's.
        roles = (
            "workspace",
            "grant",
            "socket",
            *(() if self.backend == "docker" else ("system", "toolchain")),
            *(("cache",) if self.backend == "bubblewrap" else ()),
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

    def _quarantine_scan(self, baseline: quarantine.Baseline) -> None:
        result = quarantine.quarantine_new_metadata(baseline, self.run, self.mount_plan.scanners)
        self._quarantined = list(result.quarantined)
        for message in post_run_scan.messages(result, str(self.workspace)):
            self.warn(message)

    def _log_guard(self, path: str, action: str) -> None:
        if self._pending_guard_events is not None:
            self._pending_guard_events.append((path, action))
            return
        with suppress(AuditLogError):  # A full disk must not stop paths from being protected.
            self.run_log.audit_log.write("guard", path=path, action=action)

    def _abort(self, reason: str) -> None:
        if self.failure is None:
            self.failure = f"the run was stopped: {reason}"
            self.on_failure()

"""Sets up a run's home and /tmp, and at its end tells the user of the work that is left in them."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from sandbox.audit import runs
from sandbox.audit.writer import AuditLog
from sandbox.backends.base import RunContext, SandboxSpec
from sandbox.filesystem import caches, leftovers, scratch
from sandbox.filesystem.leftovers import PrivateFolders
from sandbox.filesystem.mounts import HOST_TOOL_ROLES
from sandbox.filesystem.program_home import HomeFile, ProgramHome, shares_login
from sandbox.policy.taint import ctime
from sandbox.runtime.disk import DiskWatch
from sandbox.runtime.shell_history import ShellHistory
from sandbox.util.errors import SandboxError
from sandbox.util.files import remove_tree
from sandbox.util.pathnames import within, within_any
from sandbox.util.text import listing

_SYNC_SECONDS = 2


class RunFolders:
    """`cleanup` removes them. Before that it must end every process in the sandbox, and then call `rescue`."""

    def __init__(
        self,
        spec: SandboxSpec,
        files: Mapping[str, bytes],
        commands: list[Sequence[str]],
        context: RunContext,
        notify: Callable[[str], None],
        cleanup: ExitStack,
        *,
        program_files: Sequence[HomeFile],
        before_exit: bool,
        is_interactive: bool,
    ) -> None:
        """`files` go in the home. `commands` may grow during the run. See `remove_tree` for `before_exit`."""
        self._spec, self._run, self._context, self._notify = spec, spec.run, context, notify
        self._workspace = spec.mount_plan.workspace
        mounts, home = spec.mount_plan.mounts, spec.mount_plan.home

        def is_private(name: str) -> bool:
            """A file that the user has granted comes from the host."""
            mount = mounts.covering(f"{home}/{name}")
            return bool(mount and (mount.path, mount.role) == (home, "private"))

        history = ShellHistory(self._workspace) if is_interactive and not spec.mount_plan.kept_home else None
        files = {**files, **(history.files if history else {})}
        files = {name: files[name] for name in files if is_private(name)}
        program_files = [file for file in program_files if is_private(file.name)]
        if not spec.mount_plan.kept_home:
            files |= {file.name: content for file in program_files if (content := file.content(None))}
        self._may_hold_work = False
        self._disk: DiskWatch | None = None
        context.watchdog.add(after_early_kill, spec.run)
        cleanup.callback(self._remove, before_exit)
        self._private = _create(spec, files, commands, is_interactive)
        if history and home in self._private.folders:
            cleanup.callback(history.save, self._private.folders[home])
        if kept := spec.mount_plan.kept_home:
            for warning in cleanup.enter_context(kept.used(self._workspace, files)):
                context.warn(warning)
            if spec.policy.filesystem.keep_home:
                cleanup.callback(self._name_new_files, kept.files, set(os.listdir(kept.files)))
            if program_files:
                shares = shares_login(spec.policy)
                self._keep_in_step(ProgramHome(kept, program_files, shares=shares), cleanup)

    def _keep_in_step(self, home: ProgramHome, cleanup: ExitStack) -> None:
        is_running = True

        def poll() -> None:
            if is_running:
                home.sync_if_changed()
                self._context.loop.later(_SYNC_SECONDS, poll)

        def finish() -> None:
            nonlocal is_running
            is_running = False
            try:
                home.sync()
            except (SandboxError, OSError) as error:
                self._context.warn(f"the login was not passed on to other projects: {error}")
            if changed := ", ".join(home.dropped_changes()):
                self._notify(
                    f"the changes to {changed} last only for this run\nto keep them, make them outside"
                )

        home.prepare()
        cleanup.callback(finish)
        self._context.loop.later(_SYNC_SECONDS, poll)

    def disk_watch(self, others: Mapping[str, int], staged: Sequence[str]) -> DiskWatch:
        """For these folders and `others`. `staged` has the paths inside whose changes are held."""
        plan, private = self._spec.mount_plan, dict(self._private.folders)
        layers = list(self._private.layers.values())
        if kept := plan.kept_home:
            private[plan.home] = kept.files
            layers += (f"{kept.layers}/{scratch.layer_name(path)}" for path in self._private.layers)

        def is_counted(path: str) -> bool:
            mount = plan.mounts.covering(path := plan.to_host(path))
            if self._spec.policy.filesystem.writable_root and (not mount or mount.role in HOST_TOOL_ROLES):
                return True
            return bool(mount and (mount.role == "private" or mount.layered)) or within_any(path, staged)

        folders = dict.fromkeys((*private.values(), *layers), 0) | dict(others)
        limit, context = self._spec.policy.limits.disk, self._context
        self._disk = DiskWatch(limit, folders, private, is_counted, context.loop, context.abort)
        return self._disk

    def rescue_after_kill(self) -> None:
        self._context.watchdog.add(after_kill, vars(self._private))

    def rescue(self) -> None:
        self._may_hold_work, context, home = True, self._context, self._private.home
        # Otherwise stopping a runaway would free nothing, and a few of them would fill the disk.
        size = self._disk.size_at_stop if self._disk else None
        try:
            found = leftovers.rescue(self._private, most_bytes=size and size // 10)
        except OSError as error:
            self._warn_of_remains(error)
            return
        self._may_hold_work = False
        for path in found.rescued:
            context.log_guard(path, "rescued")
        if found.rescued:
            context.warn(
                f"the run's home and /tmp are not the host's, and it left there: {_names(found.rescued, home)}\n"
                f"that was moved to {leftovers.rescue_folder(self._run)}"
            )
        if found.too_large:
            context.warn(f"dropped to free the disk: {_names(found.too_large, home)}")
        dropped = list(found.dropped)
        if on_host := self._private.folders.get(home):
            needed = caches.needed_by(self._workspace)
            dropped += (f"{home}/{name}" for name in needed if os.path.isdir(f"{on_host}/{name}"))
        if dropped:
            self._notify(
                f"dropped with the run's private home: {_names(dropped, home)}\n"
                "to keep such files from run to run: --keep-home"
            )

    def _remove(self, before_exit: bool) -> None:
        try:
            if not self._may_hold_work:
                remove_tree(scratch.run_folder(self._run), before_exit=before_exit)
        except OSError as error:
            self._warn_of_remains(error)

    def _warn_of_remains(self, error: OSError) -> None:
        self._context.warn(
            f"the run's home and /tmp are still in {scratch.run_folder(self._run)}: {error.strerror}"
        )

    def _name_new_files(self, folder: str, before: set[str]) -> None:
        private = self._private
        ours = {path[len(private.home) + 1 :].partition("/")[0] for path in private.mount_points}
        os.chmod(folder, 0o700)
        new = (name for name in sorted(set(os.listdir(folder)) - before - ours) if name[0] != ".")
        if names := [f"~/{name}" for name in new if not caches.holds_disposable(name)]:
            self._notify(
                f"left in the kept home, and not in yours: {listing(names, folder)}\nthe kept home is {folder}"
            )


def after_early_kill(run: str) -> None:
    """The watchdog's task from before the folders are made. No command runs until the log has its first event."""
    if not runs.log_path(run).stat().st_size:
        remove_tree(scratch.run_folder(run))


def after_kill(private: dict[str, Any]) -> None:
    """The cleanup watchdog's task. With no user to warn, it writes to the audit log."""
    from sandbox.audit import reader  # Starting a run does not need it.

    with suppress(OSError), open(runs.log_path(private["run"]), "rb") as lines:
        events = (reader.parse(line) or {} for line in lines if b"mv" in line)
        private["commands"] += (event["argv"] for event in events if event.get("type") == "command")
    found = leftovers.rescue(PrivateFolders(**private))
    remove_tree(scratch.run_folder(private["run"]))
    for path in found.rescued:
        audit_log = AuditLog(runs.log_path(private["run"]))
        audit_log.write("guard", path=path, action="rescued")
        audit_log.close()


def _create(
    spec: SandboxSpec, files: Mapping[str, bytes], commands: list[Sequence[str]], is_interactive: bool
) -> PrivateFolders:
    mounts, home = spec.mount_plan.mounts, spec.mount_plan.home
    folders = scratch.create(spec.run, mounts, home, files)
    written, layers = files if home in folders else (), scratch.layers_folder(spec.run)
    return PrivateFolders(
        run=spec.run,
        home=home,
        folders=folders,
        layers={
            mount.path: f"{layers}/{scratch.layer_name(mount.path)}" for mount in mounts if mount.layered
        },
        mount_points=[mount.path for mount in mounts if not mounts.is_visible(os.path.dirname(mount.path))],
        settings={f"{home}/{name}": ctime(f"{folders[home]}/{name}") for name in written},
        roots=spec.mount_plan.roots,
        commands=commands,
        started=ctime(scratch.run_folder(spec.run)),
        is_interactive=is_interactive,
    )


def _names(paths: Iterable[str], home: str) -> str:
    return listing([f"~{path[len(home) :]}" if within(path, home) else path for path in paths], home)

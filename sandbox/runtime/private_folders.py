"""Sets up a run's home and /tmp, and at its end tells the user of the work that is left in them."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from sandbox.audit import runs
from sandbox.audit.writer import AuditLog
from sandbox.backends.base import RunContext, SandboxSpec
from sandbox.filesystem import caches, leftovers, scratch
from sandbox.filesystem.kept_home import KeptHome
from sandbox.filesystem.leftovers import Leftovers, PrivateFolders
from sandbox.policy.taint import ctime
from sandbox.util.files import remove_tree
from sandbox.util.pathnames import within
from sandbox.util.text import listing


@contextmanager
def private_folders(
    spec: SandboxSpec,
    files: Mapping[str, bytes],
    command: Sequence[str],
    context: RunContext,
    notify: Callable[[str], None],
) -> Iterator[None]:
    """`files` go in the home. Every process in the sandbox must have ended when the block does."""
    mounts, home = spec.mount_plan.mounts, spec.mount_plan.home
    # A file that the user has granted comes from the host.
    covering = {name: mounts.covering(f"{home}/{name}") for name in files}
    files = {
        name: files[name]
        for name, mount in covering.items()
        if mount and (mount.path, mount.role) == (home, "private")
    }
    with ExitStack() as cleanup:
        try:
            private = _create(spec, files, command)
        except OSError:
            remove_tree(scratch.run_folder(spec.run))
            raise
        context.watchdog.queue(after_kill, vars(private))
        cleanup.callback(_finish, private, context, notify)
        if spec.policy.filesystem.keep_home:
            kept = KeptHome.of(spec.mount_plan.workspace)
            for warning in cleanup.enter_context(kept.used(spec.mount_plan.workspace, files)):
                context.warn(warning)
            cleanup.callback(_name_new_files, kept.files, set(os.listdir(kept.files)), private, notify)
        yield


def after_kill(private: dict[str, Any]) -> None:
    """The cleanup watchdog's task. With no user to warn, it writes to the audit log."""
    for path in _remove(PrivateFolders(**private)).rescued:
        audit_log = AuditLog(runs.log_path(private["run"]))
        audit_log.write("guard", path=path, action="rescued")
        audit_log.close()


def _create(spec: SandboxSpec, files: Mapping[str, bytes], command: Sequence[str]) -> PrivateFolders:
    mounts, home = spec.mount_plan.mounts, spec.mount_plan.home
    folders = scratch.create(spec.run, mounts, home, files)
    written = files if home in folders else ()
    return PrivateFolders(
        run=spec.run,
        home=home,
        folders=folders,
        mount_points=[mount.path for mount in mounts if not mounts.is_visible(os.path.dirname(mount.path))],
        settings={f"{home}/{name}": ctime(f"{folders[home]}/{name}") for name in written},
        roots=spec.mount_plan.roots,
        command=command,
        started=ctime(scratch.run_folder(spec.run)),
    )


def _remove(private: PrivateFolders) -> Leftovers:
    found = leftovers.rescue(private)
    remove_tree(scratch.run_folder(private.run))
    return found


def _finish(private: PrivateFolders, context: RunContext, notify: Callable[[str], None]) -> None:
    try:
        found = _remove(private)
    except OSError as error:
        context.warn(
            f"the run's home and /tmp are still in {scratch.run_folder(private.run)}: {error.strerror}"
        )
        return
    for path in found.rescued:
        context.log_guard(path, "rescued")
    if found.rescued:
        context.warn(
            f"the run's home and /tmp are not the host's, and it left there: {_names(found.rescued, private.home)}\n"
            f"that was moved to {leftovers.rescue_folder(private.run)}"
        )
    if found.dropped:
        notify(
            f"dropped with the run's private home: {_names(found.dropped, private.home)}\n"
            "to keep such files from run to run: --keep-home"
        )


def _name_new_files(
    folder: str, before: set[str], private: PrivateFolders, notify: Callable[[str], None]
) -> None:
    ours = {path[len(private.home) + 1 :].partition("/")[0] for path in private.mount_points}
    os.chmod(folder, 0o700)
    new = (name for name in sorted(set(os.listdir(folder)) - before - ours) if name[0] != ".")
    if names := [f"~/{name}" for name in new if not caches.holds_disposable(name)]:
        notify(
            f"left in the kept home, and not in yours: {listing(names, folder)}\nthe kept home is {folder}"
        )


def _names(paths: Iterable[str], home: str) -> str:
    return listing([f"~{path[len(home) :]}" if within(path, home) else path for path in paths], home)

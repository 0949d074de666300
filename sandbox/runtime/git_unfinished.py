"""Warns of git commands that ended half done, since they could not replace a read-only or hidden file."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator

from sandbox.filesystem import git
from sandbox.filesystem.gitindex import GitIndex
from sandbox.filesystem.mounts import Mount
from sandbox.filesystem.plan import MountPlan
from sandbox.runtime.git_trace import GitProcess
from sandbox.util.text import listing

# Git does not translate those about a checkout.
_WRITE_ERROR = (
    r"(?:unable to (?:unlink(?: old)?|rmdir|create (?:file|symlink)|write file)|cannot create directory at"
    r"|failed to (?:remove|write to)) (?:'(.+)'(?: mode \d+)?|(.+)): [^:]+"
)
# These go on after such an error, whatever their exit status.
_CARRY_ON = ("switch", "checkout", "restore")
_MAX_NAMES = 10


def warnings(plan: MountPlan, processes: Iterable[GitProcess]) -> Iterator[str]:
    failures: dict[str, list[tuple[GitProcess, dict[str, Mount]]]] = {}
    committed_since = set()
    for process in processes:
        if process.worktree and (refused := dict(_refused(plan, process))):
            failures.setdefault(process.worktree, []).append((process, refused))
        elif process.worktree in failures and process.succeeded and process.names[-1:] == ["commit"]:
            committed_since.add(process.worktree)
    for top, found in failures.items():
        refused = {path: mount for _, paths in found for path, mount in paths.items()}
        command = "git" if top == plan.workspace else f"git -C {shlex.quote(top)}"
        stopped = next((process for process, _ in reversed(found) if not _carried_on(process)), None)
        cure = _after_stop(command, top, refused, stopped) if stopped else _after_end(command, top, refused)
        lines = [cure] if cure else []
        if top in committed_since:
            lines.append("the run committed afterwards, so check that commit for their old content")
        if lines:
            name = " ".join(["git", *(stopped or found[-1][0]).names[:1]])
            files = listing(sorted(refused), plan.workspace)
            lines = [f"`{name}` was left half done: it could not change {files}", *lines]
            yield "\n".join([*lines, _next_time(plan, set(refused.values()))])


def refusals(plan: MountPlan, processes: Iterable[GitProcess]) -> Iterator[str]:
    """Git takes a hidden file for an edited one, and asks the user to commit or stash it."""
    listed = {
        f"{process.worktree}/{name}" for process in processes if process.worktree for name in process.listed
    }
    if hidden := [path for path in listed if (m := plan.mounts.covering(path)) and m.role == "hidden"]:
        files = listing(sorted(hidden), plan.workspace)
        yield f"git stopped at files that are hidden from it: {files}\nrun that command outside"


def _refused(plan: MountPlan, process: GitProcess) -> Iterator[tuple[str, Mount]]:
    for error in filter(None, (re.fullmatch(_WRITE_ERROR, error) for error in process.errors)):
        path = os.path.normpath(os.path.join(process.worktree, error[1] or error[2]))
        mount = plan.mounts.covering(path)
        is_guarded = mount and mount.access != "write" and mount.role in ("protected", "hidden", "mandatory")
        if mount and is_guarded and path.startswith(f"{process.worktree}/") and "/.git/" not in path:
            yield path, mount


def _carried_on(process: GitProcess) -> bool:
    """`git stash` has saved the changes by the time that it resets the files."""
    is_stashing = process.names == ["stash", "reset"]
    return process.succeeded or is_stashing or (process.names or [""])[0] in _CARRY_ON


def _after_stop(command: str, top: str, refused: Iterable[str], stopped: GitProcess) -> str:
    """Git has changed the other files, but neither its index nor HEAD."""
    if stopped.names[:1] == ["stash"]:
        return (
            f"the stash is kept; to finish, run outside: {command} restore -s stash -- {_words(refused, top)}"
        )
    is_rebasing = any(
        os.path.isdir(f"{git.git_dir(f'{top}/.git')}/rebase-{kind}") for kind in ("merge", "apply")
    )
    then = f"{command} rebase --continue" if is_rebasing else "the same command"
    return (
        "it may have changed other files, which a stash sets aside together with your own edits\n"
        f"to finish, run outside: {command} stash -u, and then {then}"
    )


def _after_end(command: str, top: str, refused: Iterable[str]) -> str | None:
    """Git has changed its index. A later command may have changed it back."""
    index, stale, left = GitIndex(git.git_dir(f"{top}/.git") or top), list[str](), list[str]()
    for path in refused:
        name = os.path.relpath(path, top)
        if staged := index.content_id(name):
            stale += [] if staged in git.blob_ids(path) else [path]
        elif index.lists_below(name):
            stale += [] if os.path.isdir(path) else [path]
        elif os.path.lexists(path):
            left.append(path)
    # The run can forge the names, so nothing is deleted for good.
    steps = [
        f"{command} {step} -- {_words(paths, top)}"
        for step, paths in (("restore", stale), ("stash -u", left))
        if paths
    ]
    # The run may have chosen what the index holds, and programs on the host obey these files.
    return f"to finish, read `{command} diff -R`, then run outside: {' && '.join(steps)}" if steps else None


def _words(paths: Iterable[str], top: str) -> str:
    return shlex.join(os.path.relpath(path, top) for path in sorted(paths))


def _next_time(plan: MountPlan, mounts: set[Mount]) -> str:
    """Under review, and with --write, only the built-in protection is lifted."""
    if any(mount.overrides_grants or mount.role == "mandatory" for mount in mounts):
        return f"next time, run it outside: {min(mount.why for mount in mounts)}"
    paths = sorted(os.path.relpath(mount.path, plan.workspace) for mount in mounts)[:_MAX_NAMES]
    grants = " ".join(f"--write {shlex.quote(path)}" for path in paths)
    return f"next time: {'--review, or ' * all(mount.role == 'protected' for mount in mounts)}{grants}"

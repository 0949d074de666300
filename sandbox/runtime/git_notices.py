"""Tells the user when git has done something other than it would have outside."""

import os
import re
import shlex
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sandbox.backends.base import SandboxSpec
from sandbox.filesystem import git, git_authorship, git_signing, gitconfig, scratch, user_git
from sandbox.filesystem.git_sources import Setting, is_true
from sandbox.policy.files import open_untrusted, read_small
from sandbox.policy.taint import Taint
from sandbox.runtime import git_elsewhere, git_trace, git_unfinished
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import within
from sandbox.util.text import listing, pluralize

# A reflog entry for a commit that was made, as opposed to one that HEAD only moved to.
_MADE = (
    r"(?m)^\w+ (\w+) [^\t\n]* (\d{1,12}) [+-]\d+\t"
    r"(?:commit|cherry-pick|revert|am|[^:\n]*\((?:pick|reword|edit|squash|fixup|continue|merge)\)"
    r"|[^:\n]*(?=: Merge made))(?: \([\w-]+\))?:(?! fast-forward$)"
)
_COMMIT_HOOKS = ("pre-commit", "prepare-commit-msg", "commit-msg", "post-commit", "pre-merge-commit")
_HOOKS_BY_COMMAND = {
    "push": ("pre-push",),
    "rebase": ("pre-rebase", "post-rewrite"),
    "merge": ("post-merge",),
    "switch": ("post-checkout",),
    "checkout": ("post-checkout",),
}
_INDEX_FLAGS = {
    ("add", "-N"): "git add -N FILE",
    ("add", "--intent-to-add"): "git add -N FILE",
    ("update-index", "--assume-unchanged"): "git update-index --assume-unchanged FILE",
    ("update-index", "--skip-worktree"): "git update-index --skip-worktree FILE",
    ("sparse-checkout", ""): "git sparse-checkout reapply",
}
_MAX_LOG_BYTES = 4 << 20
_CLOCK_TICK = 10_000_000  # File times lag by up to this many nanoseconds.


class _Activity(NamedTuple):
    """What a run did in one repository."""

    git_dir: str
    top: str
    commits: list[str]
    # The subcommands of git that succeeded there.
    commands: set[str]
    config: Mapping[str, Setting]

    def value(self, key: str) -> str:
        return self.config[key].value if key in self.config else ""


class GitWatcher:
    """Create one before the launch."""

    def __init__(self, spec: SandboxSpec, *, host_tools: bool) -> None:
        self._spec, self._plan, self._host_tools = spec, spec.mount_plan, host_tools
        self._sources, self._started = spec.mount_plan.guest_git.sources, time.time_ns() - _CLOCK_TICK
        self._log_sizes = {folder: self._log_size(folder) for folder in self._plan.settings_source.git_dirs}
        # So the present remotes stay the user's, whoever rewrites the config while this run goes on.
        own = git.git_dir(f"{self._plan.workspace}/.git")
        git_authorship.note((*(git_authorship.configs_of(own) if own else ()), *self._plan.unprotected))

    def warnings(self) -> Iterator[str]:
        """Call this once every process has ended, and before held changes are collected."""
        plan, folder = self._plan, self._plan.guest_git.trace_folder
        trace_file = folder and f"{scratch.host_folder(self._spec.run, folder)}/{user_git.TRACE_NAME}"
        processes = git_trace.read(trace_file) if trace_file else []
        activities = list(self._activities(processes))
        if not processes and not activities:
            return
        yield from git_unfinished.warnings(plan, processes)
        yield from git_unfinished.refusals(plan, processes)
        yield from git_elsewhere.warnings(plan, processes)
        for activity in activities:
            for check in (
                self._unsigned,
                self._skipped_hooks,
                _skipped_patterns,
                self._skipped_template,
                self._lfs,
            ):
                yield from check(activity)
        yield from _failed_filters(processes)
        yield from _index_flags(processes) if self._spec.policy.filesystem.review else ()
        yield from self._sources.problems

    # What the run did.

    def _activities(self, processes: list[git_trace.GitProcess]) -> Iterator[_Activity]:
        commands: dict[str, set[str]] = {}
        for process in processes:
            if process.succeeded and process.worktree:
                commands.setdefault(process.worktree, set()).update(process.names[-1:])
        tops = {git_dir: top for top in commands if (git_dir := self._git_dir(top))}
        for git_dir, size in self._log_sizes.items():
            if git_dir not in tops and self._log_size(git_dir) != size and self._is_visible(git_dir):
                tops[git_dir] = user_git.checkout_of(git_dir) or self._plan.workspace
        for git_dir, top in tops.items():
            ran = commands.get(top, set())
            commits = self._new_commits(git_dir, has_committed="commit" in ran)
            if commits or not ran.isdisjoint({"commit", "tag", "init", "clone", "add", *_HOOKS_BY_COMMAND}):
                config = {setting.key: setting for setting in self._sources.effective(git_dir)}
                yield _Activity(git_dir, top, commits, ran, config)

    def _git_dir(self, top: str) -> str | None:
        """A repository in a private folder is dropped with it, so it needs no notice."""
        mount, dot_git = self._plan.mounts.covering(top), f"{top}/.git"
        if not mount or not mount.from_host or mount.role == "private":
            return None
        held = self._held(dot_git)
        if os.path.isdir(held):
            return os.path.realpath(dot_git)
        named = gitconfig.read_text(held).strip().removeprefix("gitdir: ")
        return os.path.normpath(os.path.join(top, named)) if named and "\0" not in named else None

    def _held(self, path: str) -> str:
        """Where the sandbox's version of `path` is on the host. Under review, that may be in a layer."""
        mount = self._plan.mounts.covering(path)
        if not mount or not mount.source or not mount.from_host:
            return path
        in_layer = mount.source + path[len(mount.path) :]
        return path if mount.path in self._spec.overlays and not os.path.lexists(in_layer) else in_layer

    def _log_size(self, git_dir: str) -> int:
        try:
            return os.stat(self._held(f"{git_dir}/logs/HEAD")).st_size
        except OSError:
            return 0

    def _is_new(self, path: str) -> bool:
        try:
            return os.lstat(path).st_mtime_ns >= self._started
        except OSError:
            return False

    def _new_commits(self, git_dir: str, *, has_committed: bool) -> list[str]:
        log, size = self._held(f"{git_dir}/logs/HEAD"), self._log_size(git_dir)
        start, text = self._log_sizes.get(git_dir, 0), ""
        is_users = log.startswith(git_dir) and any(within(log, root) for root in self._spec.overlays)
        if size != start and not is_users and self._is_new(log) and os.path.isfile(log):
            start = start if start < size else 0  # `git gc` may have shortened it.
            with suppress(OSError), open_untrusted(Path(log)) as file:
                file.seek(max(start, size - _MAX_LOG_BYTES))
                text = file.read(_MAX_LOG_BYTES).decode(errors="replace")
        if not text:
            return []
        made = re.findall(_MADE, "\n".join(line[:1000] for line in text.split("\n")))
        # With no known start, the dates decide. GIT_COMMITTER_DATE can set them back.
        new = [entry for entry in made if start or int(entry[1]) >= self._started // 10**9]
        return [name for name, _ in new or (made[-1:] if has_committed else [])]

    def _object(self, git_dir: str, name: str) -> bytes:
        """The start of a loose object, or nothing."""
        with suppress(PolicyError, zlib.error):
            if re.fullmatch("[0-9a-f]{40,64}", name):
                path = self._held(f"{git.common_dir(git_dir)}/objects/{name[:2]}/{name[2:]}")
                return zlib.decompressobj().decompress(read_small(path), 1 << 20)
        return b""

    def _unsigned_tags(self, git_dir: str) -> Iterator[str]:
        folder = self._held(f"{git.common_dir(git_dir)}/refs/tags")
        for parent, _, names in () if os.path.islink(folder) else os.walk(folder):
            for path in filter(self._is_new, (f"{parent}/{name}" for name in sorted(names))):
                if b"\n-----BEGIN " not in self._object(git_dir, gitconfig.read_text(path).strip()):
                    yield f"tag {os.path.relpath(path, folder)}"

    # What it would have done outside.

    def _unsigned(self, activity: _Activity) -> Iterator[str]:
        git_dir, unsigned, cures = activity.git_dir, list[str](), list[str]()
        if is_true(activity.value("commit.gpgsign")):
            headers = (self._object(git_dir, name).partition(b"\n\n")[0] for name in activity.commits)
            count = sum(b"\ngpgsig" not in header for header in headers)
            is_unlogged = "commit" in activity.commands and not self._log_size(git_dir)
            if count or is_unlogged:
                unsigned.append(pluralize(count, "commit") if count else "commits")
                cures.append("git commit --amend --no-edit -S" if count == 1 else "git rebase -f -S BASE")
        signs_tags = is_true(activity.value("tag.gpgsign")) or is_true(
            activity.value("tag.forcesignannotated")
        )
        if signs_tags and "tag" in activity.commands and (tags := list(self._unsigned_tags(git_dir))):
            unsigned += tags
            cures.append("git tag -f -s TAG 'TAG^{}'")
        config = {key: setting.value for key, setting in activity.config.items()}
        can_sign = git_signing.can_sign(self._sources, config)
        # Where the sandbox could sign, the command asked for no signature.
        if not unsigned or (can_sign and (git_dir in self._log_sizes or self._plan.guest_git.signs)):
            return
        if config.get("gpg.format") != "ssh":
            next_time = "a sandbox can sign only with an SSH key in your agent (gpg.format = ssh)"
        elif git_signing.ssh_key(self._sources, config.get("user.signingkey", "")):
            next_time = 'to sign inside, with your agent and every key in it: --socket "$SSH_AUTH_SOCK"'
        else:
            next_time = (
                'to sign inside: make user.signingKey name a .pub file, and add --socket "$SSH_AUTH_SOCK"'
            )
        when = "after the apply" if self._spec.policy.filesystem.review else "outside"
        yield (
            f"unsigned{self._where(activity)}, since your signing key stays outside: {listing(unsigned, '')}\n"
            f"to sign, run {when}: {'; '.join(cures)}\n{next_time}"
        )

    def _skipped_hooks(self, activity: _Activity) -> Iterator[str]:
        """Git passes over a hook that it cannot find without a word, and one may be a scanner for secrets."""
        named = self._sources.path(activity.value("core.hookspath"))
        folder = os.path.join(activity.top, named) if named else f"{git.common_dir(activity.git_dir)}/hooks"
        names = [name for command in activity.commands for name in _HOOKS_BY_COMMAND.get(command, ())]
        names += _COMMIT_HOOKS if activity.commits or "commit" in activity.commands else ()
        hooks = [f"{folder}/{name}" for name in sorted(set(names))]
        if skipped := [hook for hook in hooks if os.access(hook, os.X_OK) and not self._is_visible(hook)]:
            needed = {os.path.dirname(os.path.realpath(hook)) for hook in skipped}
            needed |= set() if self._is_visible(folder) else {folder}
            setting = activity.config.get("core.hookspath")
            is_own = not setting or setting.is_suspect
            files = [
                *skipped,
                *([f"{git.common_dir(activity.git_dir)}/config"] if setting and is_own else []),
            ]
            is_suspect = any(Taint().was_changed(file, or_moved=False) for file in files)
            yield (
                f"git did not run these hooks, which are out of reach: {listing(skipped, self._plan.workspace)}\n"
                f"{'a sandbox could have chosen them; if they are yours' if is_suspect else 'to run them'}: "
                + " ".join(f"--read {shlex.quote(self._grant(path, skipped))}" for path in sorted(needed))
            )

    def _grant(self, folder: str, hooks: list[str]) -> str:
        """Never all of home, even if a hook lies right there."""
        return os.path.realpath(hooks[0]) if within(self._plan.home, folder) else folder

    def _skipped_template(self, activity: _Activity) -> Iterator[str]:
        folder = self._sources.path(activity.value("init.templatedir"))
        is_new = activity.git_dir not in self._log_sizes and self._is_new(
            self._held(f"{activity.git_dir}/HEAD")
        )
        is_missed = os.path.isabs(folder) and os.path.isdir(folder) and not self._is_visible(folder)
        if is_new and is_missed and activity.git_dir == f"{activity.top}/.git":
            yield (
                f"the repository {activity.top} was made without your template {folder}, and so without its hooks\n"
                f"to add them, run outside: git init {shlex.quote(activity.top)}"
            )

    def _lfs(self, activity: _Activity) -> Iterator[str]:
        common = git.common_dir(activity.git_dir)
        objects = f"{common}/lfs/objects"
        if not os.path.isdir(self._held(objects)) or not activity.value("filter.lfs.clean"):
            return
        storage = self._sources.path(activity.value("lfs.storage"))
        if os.path.isabs(storage) and not self._sources.is_visible(storage):
            yield (
                f"lfs.storage, {storage}, is out of reach, so git-lfs has used {objects}\n"
                f"to add them, run outside: cp -R {shlex.join([objects, storage])}"
            )
        hook = f"{common}/hooks/pre-push"
        has_hook = "core.hookspath" in activity.config or os.path.exists(hook)
        if not has_hook and (activity.commits or "push" in activity.commands):
            yield (
                f"git-lfs has no pre-push hook{self._where(activity)}, so a push sends no large files\n"
                "run outside: git lfs install"
                + (" && git lfs push --all REMOTE" if "push" in activity.commands else "")
            )

    def _is_visible(self, path: str) -> bool:
        return self._sources.is_visible(path, host_tools=self._host_tools)

    def _where(self, activity: _Activity) -> str:
        return "" if within(self._plan.workspace, activity.top) else f" in {activity.top}"


def _skipped_patterns(activity: _Activity) -> Iterator[str]:
    left_out = (setting.key for setting in activity.config.values() if not setting.is_seen_inside)
    if activity.commits and (keys := [key for key in left_out if user_git.kind_of(key) == "scanner"]):
        yield (
            f"git's hooks ran without {listing(keys, '')}, which may spell out your secrets\n"
            "to check the run's commits, run outside: git secrets --scan-history"
        )


def _index_flags(processes: list[git_trace.GitProcess]) -> Iterator[str]:
    """They can hide an edit from `git status`, so `apply` does not copy them."""
    ran = {
        (name, word) for p in processes if p.succeeded for name in p.names[-1:] for word in ("", *p.options)
    }
    if commands := sorted({command for sign, command in _INDEX_FLAGS.items() if sign in ran}):
        yield f"review does not hold the flags in git's index\nafter the apply, run outside: {'; '.join(commands)}"


def _failed_filters(processes: list[git_trace.GitProcess]) -> Iterator[str]:
    if not (errors := "\n".join(error for process in processes for error in process.errors)):
        return
    names = re.findall(r"(?:clean|smudge) filter '?([\w.-]{1,40})'? failed", errors)
    names = names or re.findall(r"(?m)(?:external filter|subprocess) '([^' \n]{1,200}).*failed$", errors)
    if names:
        yield (
            f"a filter that git runs on your files failed: {listing(sorted(set(names)), '')}\n"
            "if it works outside, give it what it lacks: --read for its program or keys, --allow for its server"
        )

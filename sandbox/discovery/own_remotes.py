"""Tells which of git's settings for the workspace's repository are the user's own, so that no run widens a grant."""

import os
import re
import shlex
from functools import cache

from sandbox.filesystem import git, git_authorship, gitconfig
from sandbox.filesystem.git_sources import GitSources, Setting, is_true
from sandbox.policy import trust
from sandbox.policy.taint import Taint
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import trace

_MAX_FILE_BYTES = 16 << 20
_MAX_SETTINGS = 2000  # Each rewrite is tried on each URL.


class RemoteSettings:
    """The constructor raises PolicyError, with the reason, if the workspace has no repository of its own."""

    def __init__(self, sources: GitSources) -> None:
        self._sources, self._source, git_dir = sources, sources.source, _own_git_dir(sources)
        self.configs = git_authorship.configs_of(git_dir)
        self._own_entries = cache(lambda config: git_authorship.own_entries(config, Taint()))
        self._is_suspect = cache(self._is_suspect_file)
        settings = sources.effective(git_dir)
        if not any(s.key == "extensions.worktreeconfig" and is_true(s.value) for s in settings):
            settings = [setting for setting in settings if self.configs[1] not in setting.files]
        self.all = [
            s for s in settings if re.fullmatch(git_authorship.REMOTE_KEYS, s.key) or self._is_for_helpers(s)
        ]
        if len(self.all) > _MAX_SETTINGS:
            raise PolicyError(f"git's config has more than {_MAX_SETTINGS:,} settings for remotes")
        # Each setting that does not count, with the file that the user would have to trust.
        self.suspect = {setting: file for setting in self.all if (file := self._suspect_file(setting))}
        self.own = [setting for setting in self.all if setting not in self.suspect]

    def read(self, path: str) -> str:
        """The text of one of the user's files. Raises PolicyError if it is unusable, or could be a sandbox's."""
        content = self._source.read(path, _MAX_FILE_BYTES) if os.path.isfile(path) else None
        if content and self._is_suspect(path):
            raise PolicyError(
                f"a sandbox could have written {path}\nif it is yours: sandbox trust {shlex.quote(path)}"
            )
        return gitconfig.decode(content or b"")

    def _is_for_helpers(self, setting: Setting) -> bool:
        """A repository's config never chooses a program for the host to run."""
        return setting.key.startswith("credential.") and set(self.configs).isdisjoint(setting.files)

    def _suspect_file(self, setting: Setting) -> str | None:
        """Git on the host can check out what a run has committed, so the ctime of any other file says nothing."""
        if not setting.files or setting.files[0] not in self.configs:
            return next(filter(self._source.taint.is_hostile, setting.files), None)
        config, *included = setting.files
        own = self._own_entries(config)
        if included:
            named = (self._sources.path(value) for key, value in own if key.startswith("include"))
            is_own = included[0] in (os.path.join(os.path.dirname(config), path) for path in named)
        else:
            is_own = (setting.key, setting.value) in own
        others = [*included, *([config] if os.path.islink(config) else [])]
        return next(filter(self._source.taint.is_hostile, others), None) if is_own else config

    def _is_suspect_file(self, path: str) -> bool:
        real = trace(path).real
        return self._source.taint.was_changed(real) and not trust.is_vouched_for(real)


def _own_git_dir(sources: GitSources) -> str:
    workspace = sources.source.workspace
    dot_git = f"{workspace}/.git"
    if not (git_dir := git.git_dir(dot_git)) or not git.is_git_dir(git_dir):
        if not os.path.lexists(dot_git) and (top := git.enclosing_checkout(workspace)):
            raise PolicyError(
                f"the repository is in {top}, above the workspace\nto work in all of it: --project"
            )
        raise PolicyError("the workspace is not a git repository")
    # A run could point `.git` at another repository of the user's, to get its remotes.
    taint, common = Taint(), git.common_dir(git_dir)
    if taint.planted_link(trace(dot_git), strict=False) or (
        os.path.isfile(dot_git) and git.is_planted_pointer(dot_git, taint)
    ):
        raise PolicyError(
            f"a sandbox could have chosen where {dot_git} leads\nif that is yours: sandbox trust {shlex.quote(dot_git)}"
        )
    if common != git_dir and os.path.dirname(git_dir) != f"{common}/worktrees":
        raise PolicyError(f"{git_dir}/commondir leads to another repository")
    if not sources.is_visible(f"{common}/config"):
        raise PolicyError(f"{common}/config is out of the sandbox's reach")
    return git_dir

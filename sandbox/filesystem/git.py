"""Where a repository keeps the metadata that can make the host's git run a program."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from sandbox.filesystem import gitconfig
from sandbox.filesystem.mounts import ancestors, within

CONFIGS = ("config", "config.worktree")
METADATA = (*CONFIGS, "hooks", "commondir", "gitdir")
_DEEPEST_MODULE = 12

# Settings that git itself writes on init, clone, push -u, submodule and sparse-checkout, and that name no program.
_HARMLESS = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks"
    r"|autocrlf|eol|safecrlf|quotepath|sparsecheckout|sparsecheckoutcone|sharedrepository|untrackedcache)"
    r"|extensions\.(objectformat|refstorage|worktreeconfig|relativeworktrees)|index\.(sparse|version)"
    r"|user\.(name|email)|(commit|tag)\.gpgsign|init\.defaultbranch|pull\.(rebase|ff)|push\.(default|autosetupremote)"
    r"|branch\..+\.(merge|rebase)|remote\..+\.(fetch|push|mirror|tagopt|promisor|partialclonefilter)"
    r"|submodule\.(.+\.)?active|receive\.denynonfastforwards|gc\.auto|lfs\.repositoryformatversion"
)
_LOCATION = re.compile(r"(remote|submodule)\..+\.(url|pushurl)|branch\..+\.(remote|pushremote)")


def is_harmless(key: str, value: str, git_dir: str, roots: Iterable[str]) -> bool:
    if key == "core.worktree":  # A submodule's own checkout, unless it would aim git's writes elsewhere.
        target = os.path.realpath(os.path.join(git_dir, value))
        return any(within(target, root) for root in roots) and pointer(f"{target}/.git") == git_dir
    if _LOCATION.fullmatch(key):
        return "::" not in value.partition("[")[0] and not value.startswith("-")  # `ext::` runs a command.
    return bool(_HARMLESS.fullmatch(key))


def pointer(path: str, prefix: str = "gitdir: ") -> str | None:
    """The real path that a one-line file such as `.git` or `commondir` points to."""
    text = gitconfig.read_text(path).rstrip("\r\n") if os.path.isfile(path) else ""
    if not text.startswith(prefix) or text == prefix:
        return None
    return os.path.realpath(os.path.join(os.path.dirname(path), text.removeprefix(prefix).partition("\0")[0]))


def git_dir(dot_git: str) -> str | None:
    return os.path.realpath(dot_git) if os.path.isdir(dot_git) else pointer(dot_git)


def common_dir(directory: str) -> str:
    return pointer(f"{directory}/commondir", "") or directory


def is_git_dir(folder: str) -> bool:
    """Git takes any folder of this shape for a repository, whatever its name."""
    parts = ("objects", "commondir")
    return os.path.lexists(f"{folder}/HEAD") and any(os.path.lexists(f"{folder}/{part}") for part in parts)


def enclosing_checkout(folder: str) -> str | None:
    return next((top for top in (folder, *ancestors(folder)) if os.path.lexists(f"{top}/.git")), None)


def shared_dir(workspace: str) -> str | None:
    """The git folder outside a linked worktree or a submodule, if that folder points back at it.

    The workspace's `.git` file is hostile, so only what lies outside the workspace can vouch for it.
    """
    dot_git = f"{workspace}/.git"
    directory = None if os.path.islink(dot_git) else pointer(dot_git)
    if not directory or within(directory, workspace):
        return None
    if pointer(f"{directory}/gitdir", "") == dot_git:
        common = common_dir(directory)
        return common if os.path.dirname(directory) == f"{common}/worktrees" and is_git_dir(common) else None
    return directory if checkout_of(directory) == workspace and is_git_dir(directory) else None


def checkout_of(directory: str) -> str | None:
    """The working tree that a submodule's git folder names."""
    named = dict(gitconfig.parse(gitconfig.read_text(f"{directory}/config"))[0]).get("core.worktree")
    return os.path.realpath(os.path.join(directory, named)) if named and "\0" not in named else None


def family(directory: str) -> Iterator[str]:
    """A git folder, then those of its linked worktrees and submodules. Some may be symlinks."""
    yield directory
    for worktree in _subfolders(f"{directory}/worktrees"):
        yield from [worktree] if os.path.islink(worktree) else family(worktree)
    yield from _modules(f"{directory}/modules", 0)


def _modules(folder: str, depth: int) -> Iterator[str]:
    for child in _subfolders(folder):
        if os.path.islink(child):
            yield child
        elif os.path.lexists(f"{child}/HEAD") and not os.path.isdir(f"{child}/HEAD"):
            yield from family(child)
        elif depth < _DEEPEST_MODULE:
            yield from _modules(child, depth + 1)


def _subfolders(folder: str) -> list[str]:
    if not os.path.islink(folder):
        with suppress(OSError), os.scandir(folder) as entries:
            return [entry.path for entry in entries if entry.is_dir()]
    return []

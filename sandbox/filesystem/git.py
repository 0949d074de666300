"""Locate a repository's metadata without running git, and tell which config settings cannot run a program."""

import hashlib
import os
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from sandbox.filesystem import gitconfig
from sandbox.policy import trust
from sandbox.policy.files import open_untrusted, read_small
from sandbox.policy.taint import Taint
from sandbox.util import regex
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import ancestors, trace, within, within_any

CONFIGS = ("config", "config.worktree")
_MAX_MODULE_DEPTH = 12

# These are harmless in any repository: git neither runs a program, nor reaches another place, nor skips a check.
# First those that git writes by itself, and then those that a person chooses.
BOOKKEEPING_KEYS = (
    r"branch\..+\.(merge|rebase|description|(vscode|gh)-merge-base)|core\.sparsecheckout(cone)?|index\.sparse"
    r"|submodule\.(.+\.)?active|submodule\..+\.branch|lfs\.(repositoryformatversion|.+\.(access|locksverify))"
)
PREFERENCE_KEYS = (
    r"user\.(name|email)|core\.(autocrlf|eol|safecrlf|quotepath|filemode|untrackedcache|abbrev)|index\.version"
    r"|pull\.(rebase|ff)|push\.(default|autosetupremote)|merge\.(ff|conflictstyle|renames)|fetch\.prune|gc\.auto"
    r"|rebase\.(autostash|autosquash|updaterefs)|rerere\.(enabled|autoupdate)|diff\.(algorithm|renames)"
    r"|(advice|color)\.[\w.]+"
)
# A new repository may also have what init and clone write.
_HARMLESS_KEYS = (
    rf"{BOOKKEEPING_KEYS}|{PREFERENCE_KEYS}|(commit|tag)\.gpgsign|init\.defaultbranch|receive\.denynonfastforwards"
    r"|core\.(repositoryformatversion|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks|sharedrepository)"
    r"|extensions\.(objectformat|refstorage|worktreeconfig|relativeworktrees)"
    r"|remote\..+\.(fetch|push|mirror|tagopt|promisor|partialclonefilter)"
)
_URL_KEYS = regex.lazy(r"(remote|submodule)\..+\.(url|pushurl)|branch\..+\.(remote|pushremote)")


def is_harmless(key: str, value: str, git_dir: str, roots: Iterable[str]) -> bool:
    """Whether a setting is on the allowlist of those that cannot make git run a program or write elsewhere."""
    if "\0" in value:
        return False
    if key == "core.worktree":
        # A submodule needs this. It must name a checkout within the roots that points back at `git_dir`.
        target = os.path.realpath(os.path.join(git_dir, value))
        return within_any(target, roots) and read_pointer(f"{target}/.git") == git_dir
    if _URL_KEYS.fullmatch(key):
        # `ext::` runs a command, and a leading dash is option injection. Brackets hold an IPv6 address.
        return "::" not in value.partition("[")[0] and not value.startswith("-")
    return bool(re.fullmatch(_HARMLESS_KEYS, key))


def read_pointer(path: str, prefix: str = "gitdir: ") -> str | None:
    """The real path that a one-line file such as `.git` or `commondir` points to."""
    named = _named_path(path, prefix)
    return named and os.path.realpath(named)


def _named_path(pointer: str, prefix: str) -> str | None:
    """As git reads it: byte for byte, without the line ends at its end."""
    try:
        text = os.fsdecode(read_small(pointer)).rstrip("\r\n") if os.path.isfile(pointer) else ""
    except PolicyError:
        return None
    if not text.startswith(prefix) or text == prefix:
        return None
    return os.path.join(os.path.dirname(pointer), text.removeprefix(prefix).partition("\0")[0])


def git_dir(dot_git: str, real_path: Callable[[str], str] = os.path.realpath) -> str | None:
    """The real git folder that a `.git` folder, file or symlink stands for."""
    return real_path(dot_git) if os.path.isdir(dot_git) else read_pointer(dot_git)


def common_dir(directory: str) -> str:
    """The git folder that holds the shared config and hooks. It differs only for a linked worktree."""
    return read_pointer(f"{directory}/commondir", "") or directory


def is_git_dir(folder: str) -> bool:
    """Git takes any folder of this shape for a repository, whatever its name."""
    parts = ("objects", "commondir")
    return os.path.lexists(f"{folder}/HEAD") and any(os.path.lexists(f"{folder}/{part}") for part in parts)


def enclosing_checkouts(folder: str) -> Iterator[str]:
    """The folders with a `.git`, from `folder` upwards."""
    return (path for path in (folder, *ancestors(folder)) if os.path.lexists(f"{path}/.git"))


def enclosing_checkout(folder: str) -> str | None:
    return next(enclosing_checkouts(folder), None)


def is_planted_pointer(dot_git: str, taint: Taint) -> bool:
    """Whether a sandbox could have chosen where a `.git` file leads. It may have forged the folder there too."""
    resolved = trace(_named_path(dot_git, "gitdir: ") or dot_git)
    planted = taint.was_changed(dot_git, or_moved=False) or taint.planted_link(resolved, strict=False)
    return bool(planted) and not trust.is_vouched_for(dot_git)


def shared_dir(workspace: str) -> str | None:
    """The outside git folder of a workspace that is a linked worktree or a submodule.

    A sandbox could forge the workspace's `.git` file to get another repository mounted. So the folder that it
    names must point back at the workspace.
    """
    dot_git = f"{workspace}/.git"
    directory = None if os.path.islink(dot_git) else read_pointer(dot_git)
    if not directory or within(directory, workspace):
        return None
    if read_pointer(f"{directory}/gitdir", "") == dot_git:
        common = common_dir(directory)
        return common if os.path.dirname(directory) == f"{common}/worktrees" and is_git_dir(common) else None
    return directory if checkout_of(directory) == workspace and is_git_dir(directory) else None


def blob_ids(file: str, *, skip_empty: bool = False) -> list[str]:
    """The ids that a small file's content has in git, by either hash function."""
    try:
        content = read_small(file)
    except PolicyError:
        return []
    blob = b"blob %d\0%b" % (len(content), content)
    ids = [hashlib.sha1(blob, usedforsecurity=False).hexdigest(), hashlib.sha256(blob).hexdigest()]
    return ids if content or not skip_empty else []


def has_object(directory: str, object_id: str) -> bool:
    """Whether a repository stores an object, loose or in a pack. See gitformat-pack(5)."""
    if os.path.lexists(f"{directory}/objects/{object_id[:2]}/{object_id[2:]}"):
        return True
    raw = bytes.fromhex(object_id)
    folder, _, names = next(os.walk(f"{directory}/objects/pack"), ("", [], []))
    for name in (name for name in names if name.endswith(".idx")):
        with suppress(OSError, struct.error), open_untrusted(Path(folder, name)) as file:
            # After the header, a table says how many of the sorted ids start with at most each byte.
            counts = (0, *struct.unpack("!8x256I", os.pread(file.fileno(), 1032, 0)))
            first, count = counts[raw[0]], min(max(counts[raw[0] + 1] - counts[raw[0]], 0), 1 << 18)
            if raw in os.pread(file.fileno(), count * len(raw), 1032 + first * len(raw)):
                return True
    return False


def checkout_of(directory: str) -> str | None:
    """The working tree that a submodule's git folder names."""
    text = gitconfig.read_text(f"{directory}/config")
    worktree = dict(gitconfig.parse(text)[0]).get("core.worktree") if "worktree" in text.lower() else None
    return os.path.realpath(os.path.join(directory, worktree)) if worktree and "\0" not in worktree else None


def walk_git_dirs(directory: str) -> Iterator[str]:
    """A git folder, then those of its linked worktrees and submodules. Some may be symlinks."""
    yield directory
    for worktree in _subfolders(f"{directory}/worktrees"):
        yield from [worktree] if os.path.islink(worktree) else walk_git_dirs(worktree)
    yield from _submodule_git_dirs(f"{directory}/modules", 0)


def _submodule_git_dirs(folder: str, depth: int) -> Iterator[str]:
    """A submodule's name may contain slashes, so its git folder can lie several levels down."""
    for child in _subfolders(folder):
        if os.path.islink(child):
            yield child
        elif os.path.lexists(f"{child}/HEAD") and not os.path.isdir(f"{child}/HEAD"):
            yield from walk_git_dirs(child)
        elif depth < _MAX_MODULE_DEPTH:
            yield from _submodule_git_dirs(child, depth + 1)


def _subfolders(folder: str) -> list[str]:
    if not os.path.islink(folder):
        with suppress(OSError), os.scandir(folder) as entries:
            return [entry.path for entry in entries if entry.is_dir()]
    return []

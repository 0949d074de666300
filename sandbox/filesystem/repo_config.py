"""A run changes a private copy of a repository's config. Afterwards, its harmless changes are saved in the real one."""

import os
import re
import shlex
import stat
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from sandbox.filesystem import git, gitconfig
from sandbox.filesystem.gitconfig import ConfigEntry
from sandbox.filesystem.gitconfig_edit import with_values
from sandbox.filesystem.mounts import Mounts
from sandbox.policy.files import read_small
from sandbox.util import paths
from sandbox.util.errors import PolicyError
from sandbox.util.files import open_folder
from sandbox.util.text import listing

GUEST_FOLDER = "/.sandbox/git"
_MAX_COPIES = 64  # Each adds to the start-up time. Further configs are read-only.

# Changing these makes the host's git neither run a program, nor reach another place, nor skip a check.
_HARMLESS_KEYS = re.compile(
    r"branch\..+\.(merge|rebase|description|(vscode|gh)-merge-base)|user\.(name|email)"
    r"|core\.(sparsecheckout|sparsecheckoutcone|autocrlf|eol|safecrlf|quotepath|filemode|untrackedcache|abbrev)"
    r"|extensions\.worktreeconfig|index\.(sparse|version)|submodule\.(.+\.)?active|submodule\..+\.branch"
    r"|pull\.(rebase|ff)|push\.(default|autosetupremote)|merge\.(ff|conflictstyle|renames)|fetch\.prune|gc\.auto"
    r"|rebase\.(autostash|autosquash|updaterefs)|rerere\.(enabled|autoupdate)|diff\.(algorithm|renames)"
    r"|(advice|color)\.[\w.]+|lfs\.(repositoryformatversion|.+\.(access|locksverify))"
)
_Values = dict[str, list[str]]


def select(mounts: Mounts, git_dirs: Iterable[str], protected_reasons: Mapping[str, str]) -> tuple[str, ...]:
    """The configs that are read-only for no other reason than the built-in one. The topmost come first."""
    configs = (f"{git_dir}/{name}" for git_dir in git_dirs for name in git.CONFIGS)
    found = [
        path
        for path in configs
        if (mount := mounts.at(path))
        and (mount.role, mount.why, mount.folder) == ("protected", protected_reasons.get(path), False)
    ]
    return tuple(sorted(found, key=lambda path: path.partition("/.git/")[0].count("/"))[:_MAX_COPIES])


def guest_path(config: str) -> str:
    return f"{GUEST_FOLDER}/{_copy_name(config)}"


def _copy_name(config: str) -> str:
    return paths.hashed(config)[:16]


def make_copies(configs: Iterable[str], folder: str) -> dict[str, str]:
    """Returns the text of each config that could be copied."""
    originals = {}
    for config in configs:
        with suppress(OSError, PolicyError):
            text = _read(config)
            (copy := Path(folder, _copy_name(config))).write_bytes(os.fsencode(text))
            copy.chmod(
                0o444
            )  # Git replaces it all the same. Any other write fails, as most would not be saved.
            originals[config] = text
    return originals


def save_changes(originals: Mapping[str, str], folder: str, workspace: str) -> list[str]:
    """Call this once every process in the sandbox has ended. Returns warnings about what was not saved."""
    warnings = []
    for config, original in originals.items():
        name = listing([config], workspace)
        try:
            os.chmod(folder, 0o700)
            if (text := _read(f"{folder}/{_copy_name(config)}")) == original:
                continue
            unsaved = _save(config, _parse(original), _parse(text))
        except (OSError, PolicyError) as error:
            warnings.append(
                f"the run's changes to {name} were not saved: {getattr(error, 'strerror', error)}"
            )
            continue
        if unsaved:
            warnings.append(
                f"not saved in {name}, since git on the host would obey it: {listing(unsaved, workspace)}\n"
                f"set that outside; or to allow it: --write {shlex.quote(name)}"
            )
    return warnings


def changes(before: list[ConfigEntry], after: list[ConfigEntry]) -> tuple[_Values, list[str]]:
    """The new values of each key that it is harmless to change so, and the other keys that have changed."""
    old, new = _by_key(before), _by_key(after)
    changed = {key: new.get(key, []) for key in old | new if old.get(key) != new.get(key)}
    refused = {key for key in changed if not _is_harmless(key, old, new)}
    # Half of a branch's tracking would make it follow another remote's branch.
    refused |= {f"{key[:-6]}merge" for key in refused if re.fullmatch(r"branch\..+\.remote", key)}
    harmless = {key: values for key, values in changed.items() if key not in refused}
    return harmless, [key for key in changed if key in refused]


def _is_harmless(key: str, old: _Values, new: _Values) -> bool:
    values = new.get(key, [])
    if re.fullmatch(r"branch\..+\.(remote|pushremote)", key):
        # A remote can also be given as a URL or a path, where a push would run that repository's hooks.
        return all(value == "." or f"remote.{value}.url" in old for value in values)
    if match := re.fullmatch(r"remote\.(.+)\.(fetch|tagopt)", key):
        if (url := f"remote.{match[1]}.url") not in old or old[url] != new.get(url):
            return False  # The remote itself is not added, changed or removed.
        pattern = rf"\+?refs/[^:]+:refs/remotes/{re.escape(match[1])}/[^:]+|--(no-)?tags"
        return all(re.fullmatch(pattern, value) or value in old.get(key, ()) for value in values)
    if re.fullmatch(r"submodule\..+\.url", key):
        # Git takes a new submodule's URL from .gitmodules, which the run can write anyway.
        return not (values and key in old) and all(git.is_harmless(key, value, "", ()) for value in values)
    # With `matching`, a push would publish more than the current branch.
    return bool(_HARMLESS_KEYS.fullmatch(key)) and (key != "push.default" or "matching" not in values)


def _save(config: str, before: list[ConfigEntry], after: list[ConfigEntry]) -> list[str]:
    """Returns the keys that were not saved."""
    harmless, unsaved = changes(before, after)
    if not harmless:
        return unsaved
    folder, name = open_folder(os.path.dirname(config)), os.path.basename(config)
    try:
        os.close(os.open(f"{name}.lock", os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder))  # As git locks it.
        try:
            # In place, since a rename would detach the mount that guards this file in another running sandbox.
            with open(os.open(name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "r+b") as file:
                _check_plain(os.fstat(file.fileno()))
                old, now = _by_key(before), _by_key(_parse(text := os.fsdecode(file.read())))
                # What the user has changed meanwhile stays.
                wanted = {key: values for key, values in harmless.items() if now.get(key) == old.get(key)}
                edited = with_values(_normalised(text), wanted)
                file.seek(0)
                file.write(os.fsencode(edited))
                file.truncate()
        finally:
            os.unlink(f"{name}.lock", dir_fd=folder)
    except FileExistsError:
        raise PolicyError(f"{name}.lock is in the way") from None
    finally:
        os.close(folder)
    return unsaved


def _read(path: str) -> str:
    _check_plain(os.lstat(path))
    return os.fsdecode(read_small(Path(path)))


def _check_plain(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
        raise PolicyError("it is a link, or not a file")


def _normalised(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def _parse(text: str) -> list[ConfigEntry]:
    entries, is_complete = gitconfig.parse(_normalised(text))
    if not is_complete:
        raise PolicyError("it is not a valid git config")
    return entries


def _by_key(entries: Iterable[ConfigEntry]) -> _Values:
    values = defaultdict(list)
    for key, value in entries:
        values[key].append(value)
    return dict(values)

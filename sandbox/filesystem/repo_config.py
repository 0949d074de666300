"""A run changes a private copy of a repository's config. Afterwards, its harmless changes are saved in the real one."""

import glob
import os
import re
import shlex
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from sandbox.filesystem import git, git_authorship, gitconfig
from sandbox.filesystem.gitconfig import ConfigEntry
from sandbox.filesystem.gitconfig_edit import with_values
from sandbox.filesystem.mounts import Mounts
from sandbox.policy.files import MAX_BYTES, read_small
from sandbox.util import paths
from sandbox.util.errors import PolicyError
from sandbox.util.files import open_folder, write_below
from sandbox.util.text import listing

GUEST_FOLDER = "/.sandbox/git"
_MAX_COPIES = 64  # Each adds to the start-up time. Further configs are read-only.
# A config that is too large to read would leave its hooks folder unguarded in later runs.
_MAX_SAVED_BYTES = MAX_BYTES // 2
_WORKTREE_SWITCH = "extensions.worktreeconfig"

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
            write_below(
                folder, _copy_name(config), os.fsencode(text)
            )  # A sandbox may have left a symlink there.
            # Git replaces it all the same. Any other write fails, as most would not be saved.
            Path(folder, _copy_name(config)).chmod(0o444)
            originals[config] = text
    return originals


def save_changes(originals: Mapping[str, str], folder: str, workspace: str) -> list[str]:
    """Call this once every process in the sandbox has ended. Returns warnings for the user."""
    warnings: list[str] = []
    for config, original in originals.items():
        name = listing([config], workspace)
        try:
            os.chmod(folder, 0o700)
            if (text := _read(f"{folder}/{_copy_name(config)}")) != original:
                warnings += _save(config, name, _parse(original), _parse(text))
        except (OSError, PolicyError) as error:
            warnings.append(
                f"the run's changes to {name} were not saved: {getattr(error, 'strerror', error)}"
            )
    return warnings


def changes(before: list[ConfigEntry], after: list[ConfigEntry], git_dir: str) -> tuple[_Values, list[str]]:
    """The new values of each key that it is harmless to change so, and the other keys that have changed."""
    old, new = _by_key(before), _by_key(after)
    changed = {key: new.get(key, []) for key in old | new if old.get(key) != new.get(key)}
    refused = {key for key in changed if not _is_harmless(key, old, new)}
    # This switch brings other files into force. Turning it off would drop their settings.
    if changed.get(_WORKTREE_SWITCH) == ["true"] and _has_harmless_worktree_configs(git_dir):
        refused.remove(_WORKTREE_SWITCH)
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
    if key == "push.default":  # With the others, a push can change a branch of another name.
        return all(value in ("simple", "current", "nothing") for value in values)
    return bool(re.fullmatch(f"{git.BOOKKEEPING_KEYS}|{git.PREFERENCE_KEYS}", key))


def harmless_for_worktree(entries: list[ConfigEntry], git_dir: str) -> list[ConfigEntry]:
    """Of the entries of a `config.worktree`, those that may be added to the config of the user's repository."""
    shared = gitconfig.parse(gitconfig.read_text(f"{git.common_dir(git_dir)}/config"))[0]
    # Git moves these here. With another working tree, a relative `core.hooksPath` would name an unguarded folder.
    moved = [entry for entry in shared if entry[0] in ("core.worktree", "core.bare")]
    return [entry for entry in entries if entry in moved or re.fullmatch(git.BOOKKEEPING_KEYS, entry[0])]


def _has_harmless_worktree_configs(git_dir: str) -> bool:
    folders = (git_dir, *glob.glob(f"{glob.escape(git_dir)}/worktrees/*", include_hidden=True))
    for folder in folders:
        try:
            entries = _parse(_read(f"{folder}/config.worktree"))
        except FileNotFoundError:
            continue
        except (OSError, PolicyError):
            return False
        if harmless_for_worktree(entries, folder) != entries:
            return False
    return True


def _save(config: str, name: str, before: list[ConfigEntry], after: list[ConfigEntry]) -> Iterator[str]:
    harmless, refused = changes(before, after, os.path.dirname(config))
    if refused:
        yield (
            f"not saved in {name}, since git on the host would obey it: {listing(refused, '')}\n"
            f"set that outside; or to allow it: --write {shlex.quote(name)}"
        )
    if any(re.fullmatch(r"remote\..+\.url", key) for key in _by_key(before).keys() - _by_key(after).keys()):
        yield "`git remote` was left half done: only the remote's branches have changed\nrepeat that command outside"
    git_authorship.note([config])  # After our own write, its ctime says that a run could have changed it.
    saved = _write(config, _by_key(before), harmless) if harmless else {}
    if lost := [key for key in harmless if key not in saved]:
        yield f"not saved in {name}, since it was changed outside meanwhile: {listing(lost, '')}"
    # The run may have meant a copy of the repository, whose config is a symlink to the same private file.
    if chosen := [key for key in saved if re.fullmatch(git.PREFERENCE_KEYS, key)]:
        yield f"the run changed these settings in {name}: {listing(chosen, '')}"


def _write(config: str, old: _Values, changed: _Values) -> _Values:
    """Returns the changes that hold now. What the user has changed meanwhile stays."""
    folder, name = open_folder(os.path.dirname(config)), os.path.basename(config)
    try:
        os.close(os.open(f"{name}.lock", os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder))  # As git locks it.
        try:
            # In place, since a rename would detach the mount that guards this file in another running sandbox.
            with open(os.open(name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "r+b") as file:
                _check_plain(os.fstat(file.fileno()))
                now = _by_key(_parse(text := os.fsdecode(file.read())))
                wanted = {
                    key: values
                    for key, values in changed.items()
                    if now.get(key, []) in (old.get(key, []), values)
                }
                edited = os.fsencode(with_values(_normalised(text), wanted))
                if len(edited) > max(_MAX_SAVED_BYTES, file.tell()):
                    raise PolicyError(f"it would be larger than {_MAX_SAVED_BYTES >> 10} KiB")
                file.seek(0)
                file.write(edited)
                file.truncate()
        finally:
            os.unlink(f"{name}.lock", dir_fd=folder)
    except FileExistsError:
        raise PolicyError(f"{name}.lock is in the way") from None
    finally:
        os.close(folder)
    return wanted


def _read(path: str) -> str:
    _check_plain(os.lstat(path))
    return os.fsdecode(read_small(path))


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

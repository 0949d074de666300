"""Remembers which of a repository's settings for its remotes are the user's own, and which a run could have made.

A config's ctime cannot tell that alone. Saving a run's harmless settings would make the user's remotes suspect, and
the user's next `git push -u` would clear a run's. So each setting is judged when it is first seen, and that is stored:
a hash for each of the user's, and a mark while the file has any other.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from sandbox.filesystem import git, gitconfig
from sandbox.policy import trust
from sandbox.policy.taint import Taint
from sandbox.util import paths

# The keys that decide where git connects, and as whom.
REMOTE_KEYS = (
    r"remote\..+\.(lfs)?(push)?url|url\..*\.(push)?insteadof|lfs\.(push)?url|core\.sshcommand"
    r"|credential\.(.+\.)?(username|usehttppath)"
)
_JUDGED_KEYS = rf"{REMOTE_KEYS}|include(if\..*)?\.path"
# The stored words: the mark, a prefix for what `sandbox trust` accepted, and a suffix for what overrides a URL.
_SUSPECT, _TRUSTED, _OVERRIDE = "suspect", "trusted:", ":override"


def own_entries(config: str, taint: Taint, *, by_run: bool = False) -> set[gitconfig.ConfigEntry]:
    """The user's settings for remotes in the file at the real path `config`. With `by_run`, no new one is."""
    entries = gitconfig.parse(gitconfig.read_text(config))[0]
    hashes = {entry: _hash(*entry) for entry in entries if re.fullmatch(_JUDGED_KEYS, entry[0])}
    stored = set((taint.stored("remotes", config) or "").split())
    known = {word.removeprefix(_TRUSTED): word for word in stored}
    if known.keys() != stored and not trust.was_ever_trusted(Path(config)):  # It has been revoked.
        known = {word: word for word in (*stored, _SUSPECT) if not word.startswith(_TRUSTED)}
    # A run that removes a `pushurl` or an `insteadOf` changes where git connects, with nothing new to see.
    if by_run and any(each.endswith(_OVERRIDE) for each in known.keys() - hashes.values()):
        known = {}
    if new := set(hashes.values()) - known.keys():
        if not (by_run or _SUSPECT in known or taint.was_changed(config, or_moved=False)):
            known |= {each: each for each in new}
        elif trust.is_vouched_for(config):
            known |= {each: _TRUSTED + each for each in new}
    # A setting that the user has removed is forgotten, or a run could bring it back.
    words = {known.get(each, _SUSPECT) for each in hashes.values()}
    if entries and words != stored:
        taint.remember({("remotes", config): " ".join(sorted(words))})
    return {entry for entry, each in hashes.items() if each in known}


def _hash(key: str, value: str) -> str:
    return paths.hashed(f"{key}\0{value}") + _OVERRIDE * key.endswith((".pushurl", "insteadof"))


def note(files: Iterable[str], *, by_run: bool = False) -> None:
    """Judge the repositories' configs among `files`: before a run can change them, and with `by_run` afterwards."""
    taint = Taint()
    for file in files:
        if os.path.basename(file) in git.CONFIGS and os.path.lexists(file):
            own_entries(file, taint, by_run=by_run)


def configs_of(git_dir: str) -> tuple[str, str]:
    return f"{git.common_dir(git_dir)}/config", f"{git_dir}/config.worktree"

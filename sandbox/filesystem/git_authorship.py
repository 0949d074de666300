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
INCLUDE_KEYS = r"include(if\..*)?\.path"
_SUSPECT, _TRUSTED = "suspect", "trusted:"


def foreign_and_own(
    config: str, taint: Taint, *, by_run: bool = False
) -> tuple[set[gitconfig.ConfigEntry], set[gitconfig.ConfigEntry]]:
    """Judge those settings in the file at the real path `config`. With `by_run`, any new one is a run's."""
    entries = gitconfig.parse(gitconfig.read_text(config))[0]
    hashes = {
        e: paths.hashed("\0".join(e)) for e in entries if re.fullmatch(f"{REMOTE_KEYS}|{INCLUDE_KEYS}", e[0])
    }
    stored = set((taint.stored("remotes", config) or "").split())
    known = {word.removeprefix(_TRUSTED): word for word in stored}
    if any(word.startswith(_TRUSTED) for word in stored) and not trust.was_ever_trusted(Path(config)):
        known = {word: word for word in (*stored, _SUSPECT)}
    if new := set(hashes.values()) - known.keys():
        if not (by_run or _SUSPECT in known or taint.was_changed(config, or_moved=False)):
            known |= {each: each for each in new}
        elif trust.is_vouched_for(config):
            known |= {each: _TRUSTED + each for each in new}
    # A setting that the user has removed is forgotten, or a run could bring it back.
    words = {known.get(each, _SUSPECT) for each in hashes.values()}
    if entries and words != stored:
        taint.remember({("remotes", config): " ".join(sorted(words))})
    own = {entry for entry, each in hashes.items() if each in known}
    return hashes.keys() - own, own


def note(files: Iterable[str], *, by_run: bool = False) -> None:
    """Judge the repositories' configs among `files`: before a run can change them, and with `by_run` afterwards."""
    taint = Taint()
    for file in files:
        if os.path.basename(file) in git.CONFIGS and os.path.lexists(file):
            foreign_and_own(file, taint, by_run=by_run)


def configs_of(git_dir: str) -> tuple[str, str]:
    return f"{git.common_dir(git_dir)}/config", f"{git_dir}/config.worktree"

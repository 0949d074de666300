"""Finds the top of the project that a folder belongs to.

The top becomes the workspace, so nothing that a run or a cloned repository could have left may choose it.
"""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from sandbox.policy import trust
from sandbox.policy.files import WORKSPACE_FILE, Layer, parse_layer, read_small
from sandbox.policy.taint import Taint
from sandbox.util import paths
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import ancestors, within

Notify = Callable[[str], object]
# A run's commits change the git folder, but not these, so their ctimes tell who made it.
_MADE_BY_GIT_INIT = ("hooks", "description", "info", "config", "refs", "branches")


def ignore(_notice: str) -> None:
    pass


def key_of(layer: Layer) -> bool | None:
    value: bool | None = layer.tables.get("filesystem", {}).get("project")
    return value


def holding(name: str, folder: Path) -> list[Path]:
    """The folders that have an entry `name`, from `folder` upwards."""
    return [
        Path(each) for each in (str(folder), *ancestors(str(folder))) if os.path.lexists(f"{each}/{name}")
    ]


def switch(folder: Path, notify: Notify) -> Layer | None:
    """`filesystem.project` alone, as the nearest trusted sandbox.toml at or above `folder` sets it."""
    for place, value, is_trusted in _keys(folder):
        if is_trusted:
            return Layer(str(place / WORKSPACE_FILE), {"filesystem": {"project": value}})
        if value and place != folder:
            notify(
                f"{place / WORKSPACE_FILE} is not trusted, or has changed since, so its filesystem.project is ignored\n"
                f"to accept it: {trust.command(place)}"
            )
    return None


def find_top(folder: Path, notify: Notify = ignore) -> Path:
    """The nearest folder with a trusted key, or else with a repository, or else with a sandbox.toml; or `folder`."""
    limit = Path("/")
    for place, value, is_trusted in _keys(folder):
        if value and is_trusted:
            return place
        if value and trust.was_ever_trusted(place / WORKSPACE_FILE):
            limit = place
    marks = [
        place / name
        for name in (".git", WORKSPACE_FILE)
        for place in _possible_tops(holding(name, folder))
        if place.is_relative_to(limit) and not is_shared(place)
        if name == ".git" or not holds_projects(place)
    ]
    taint = Taint()
    doubtful = list(takewhile(lambda mark: _is_doubtful(mark, taint), marks))
    cure = "to mark the top, run there: sandbox init; or name it with -C"
    if len(doubtful) == len(marks):
        if marks and marks[0].parent != folder:
            notify(f"a sandbox could have made {marks[0]}, so the workspace stays {folder}\n{cure}")
        return folder
    top = marks[len(doubtful)].parent
    for mark in doubtful:
        # A run in a real project could make its mark look planted, so that the next run gets the folder above.
        if any(not within(str(top), root) for root in taint.past_roots(str(mark))):
            raise PolicyError(
                f"cannot tell whether the project's top is {top} or {mark.parent}, "
                f"since a sandbox could have made {mark}\n{cure}"
            )
    return top


def can_be_top(folder: str | Path) -> bool:
    return not paths.holds_home(str(folder)) and not is_shared(folder) and not holds_projects(folder)


def is_shared(folder: str | Path) -> bool:
    """Whether any user can leave files in a folder, as in /tmp."""
    mode = os.stat(folder).st_mode
    return bool(mode & stat.S_IWOTH and mode & stat.S_ISVTX)


def holds_projects(folder: str | Path) -> bool:
    """Whether it is a folder such as ~/src, which holds repositories and is none itself."""
    with suppress(OSError):
        inner = (os.path.lexists(f"{folder}/{name}/.git") for name in os.listdir(folder))
        return not os.path.lexists(f"{folder}/.git") and any(inner)
    return True


def _possible_tops(folders: Iterable[Path]) -> list[Path]:
    return [each for each in folders if not paths.holds_home(str(each))]


def _keys(folder: Path) -> Iterator[tuple[Path, bool, bool]]:
    """Each folder whose file sets the key, with its value and trust, up to the first that the user has trusted.

    That ends the search even if the file has changed since. Otherwise an edit would move the top upwards.
    """
    for place in _possible_tops(holding(WORKSPACE_FILE, folder)):
        path = place / WORKSPACE_FILE
        try:
            content = read_small(path)
            value = key_of(parse_layer(path, content))
        except PolicyError:  # It is reported when its denials are read.
            value = None
        if value is not None:
            yield place, value, trust.is_trusted(path, content)
            if trust.was_ever_trusted(path):
                return


def _is_doubtful(mark: Path, taint: Taint) -> bool:
    if not taint.past_roots(str(mark)):
        return False
    if mark.is_symlink() or not mark.is_dir():
        return taint.was_changed(str(mark), or_moved=False) and not trust.is_vouched_for(str(mark))
    parts = filter(os.path.lexists, (f"{mark}/{name}" for name in _MADE_BY_GIT_INIT))
    untouched = (part for part in parts if not taint.was_changed(part, or_moved=False))
    # Two, since a run could rename to `.git` an ordinary folder that has a `config`.
    return not (next(untouched, None) and next(untouched, None))

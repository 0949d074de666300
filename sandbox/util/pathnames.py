"""Compare absolute paths, and resolve them while noting each symlink, since a sandbox may control one."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import repeat, takewhile
from typing import NamedTuple

_MAX_LINKS = 40  # The kernel's own limit.


class Trace(NamedTuple):
    """A resolved path."""

    real: str
    # The real location and the target of each symlink on the way.
    links: tuple[tuple[str, str], ...]

    @property
    def steps(self) -> tuple[str, ...]:
        """The real location of each symlink on the way, and then of the path itself."""
        return (*(link for link, _ in self.links), self.real)


def link_target(path: str) -> str | None:
    try:
        return os.readlink(path)
    except (OSError, ValueError):
        return None


def is_executable(path: str) -> bool:
    return os.access(path, os.X_OK) and os.path.isfile(path)


def tracer() -> Callable[[str], Trace]:
    """A `trace` that looks at each folder only once, for many paths at one moment."""
    read_link = cache(link_target)

    def step(above: Trace, path: str) -> Trace:
        name = path.rpartition("/")[2]
        if name in ("", ".", "..") or read_link(real := f"{above.real.rstrip('/')}/{name}"):
            return trace(path, read_link)
        return Trace(real, above.links)

    return Inherited(Trace("/", ()), step)


def trace(path: str, read_link: Callable[[str], str | None] = link_target) -> Trace:
    """Resolve an absolute path. Parts that do not exist are kept as they are written."""
    real, links = "", list[tuple[str, str]]()
    pending = path.split("/")[::-1]
    while pending:
        part = pending.pop()
        if part == "..":
            real = real.rpartition("/")[0]
        elif part not in ("", "."):
            step = f"{real}/{part}"
            if len(links) < _MAX_LINKS and (target := read_link(step)):
                links.append((step, target))
                pending += target.split("/")[::-1]
                real = "" if target.startswith("/") else real
            else:
                real = step
    return Trace(real or "/", tuple(links))


def within(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies under it. Both are absolute and normalised."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def moved(path: str, old: str, new: str) -> str:
    """Where `path` is once the folder `old` is at `new`. Neither folder may be `/`."""
    return new + path[len(old) :] if within(path, old) else path


def within_any(path: str, folders: Iterable[str]) -> bool:
    return any(map(within, repeat(path), folders))


def ancestors(path: str) -> Iterator[str]:
    """The folders above `path`, nearest first."""
    while path != "/":
        path = path.rpartition("/")[0] or "/"
        yield path


def folders_above(paths: Iterable[str]) -> set[str]:
    """All the ancestors of `paths`, in time that does not grow with their depth."""
    found: set[str] = set()
    for path in paths:
        found.update(takewhile(lambda folder: folder not in found, ancestors(path)))
    return found


class Inherited[T]:
    """A value for each absolute path, derived from its parent's and cached, so that a deep tree costs no more."""

    def __init__(self, top: T, derive: Callable[[T, str], T]) -> None:
        self._values, self._derive = {"": top}, derive

    def __call__(self, path: str) -> T:
        pending = []
        while path not in self._values:
            pending.append(path)
            path = path.rpartition("/")[0]
        value = self._values[path]
        for below in reversed(pending):
            value = self._values[below] = self._derive(value, below)
        return value


def topmost_of(folders: Iterable[str]) -> Callable[[str], str | None]:
    """A function that gives the topmost of `folders` that a path is or lies under. For many paths."""
    if not (known := set(folders)):
        return lambda _: None
    return Inherited[str | None](None, lambda above, path: above or (path if path in known else None))

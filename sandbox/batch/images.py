"""Which images a batch's lines may name. Each is fetched by the launcher, outside the network rules."""

import os
import re
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path

from wcmatch import glob

from sandbox.policy import image_names
from sandbox.util.errors import PolicyError

_FLAGS = glob.GLOBSTAR | glob.CASE
_WILDCARD = re.compile(r"\*+|\?")
_ID = re.compile(r"(sha256:)?[0-9a-f]+")


class PermittedImages:
    """The batch's own image, and those that match one of `patterns`. Paths start at `root`."""

    def __init__(self, own: str | None, patterns: Sequence[str], root: Path) -> None:
        self._own, self._patterns, self._root = own, patterns, root
        try:
            self._kinds = [image_names.parse(_example(pattern)).kind for pattern in patterns]
        except PolicyError as error:
            raise PolicyError(f"--allow-image: with a letter for each wildcard, {error}") from None

    def check(self, name: str) -> None:
        """Raises PolicyError. A wildcard never changes the kind of source, and never stands for a registry."""
        if name == self._own or (name in self._patterns and not _WILDCARD.search(name)):
            return
        image = image_names.parse(name)
        patterns = (
            each for each, kind in zip(self._patterns, self._kinds, strict=True) if kind == image.kind
        )
        matches = self._matches_file if image.kind == "file" else _matches_name
        if not any(matches(image, pattern) for pattern in patterns):
            permitted = ", ".join(filter(None, (self._own, *self._patterns))) or "none"
            raise PolicyError(
                f"image: {name} is not among the batch's ({permitted}); to permit it: --allow-image"
            )

    def _matches_file(self, image: image_names.ImageReference, pattern: str) -> bool:
        wanted = image_names.parse(pattern)
        path, permitted = (os.path.expanduser(each.target) for each in (image, wanted))
        # After a symlink, `..` leads elsewhere than it seems to.
        if ".." in dropwhile("..".__eq__, Path(path).parts):
            return False
        path, permitted = (os.path.normpath(self._root / each) for each in (path, permitted))
        return _matches(path, permitted) and (not wanted.choice or _matches(image.choice, wanted.choice))


def from_root(name: str, root: Path) -> str:
    """An image's name with any path in it as seen from `root`, for a task that has another workspace."""
    try:
        image = image_names.parse(name)
    except PolicyError:  # It is for the backend to judge.
        return name
    if image.kind != "file":
        return name
    path = str(root / os.path.expanduser(image.target))
    return (
        path if name == image.target else ":".join(filter(None, (name.partition(":")[0], path, image.choice)))
    )


def _example(pattern: str) -> str:
    return re.sub(r"@(sha256:)?x$", "", _WILDCARD.sub("x", pattern))


def _matches_name(image: image_names.ImageReference, pattern: str) -> bool:
    name, pattern = image.target, pattern.removeprefix(image_names.REGISTRY_PREFIX)
    # An id could name any image of the engine's, such as another sandbox's root.
    if _ID.fullmatch(name) or _has_registry(name) != _has_registry(_example(pattern)):
        return False
    return _matches(name, pattern) or _matches(image_names.with_tag(name), image_names.with_tag(pattern))


def _has_registry(name: str) -> bool:
    """By Docker's rule."""
    first, slash, _ = name.partition("/")
    return bool(slash) and (
        first == "localhost" or first != first.lower() or not {".", ":"}.isdisjoint(first)
    )


def _matches(text: str, pattern: str) -> bool:
    """Only `*`, `**` and `?` are special, so a bracket in a folder's name or around an address is itself."""
    return glob.globmatch(text, re.sub(r"[][\\]", r"\\\g<0>", pattern), flags=_FLAGS)

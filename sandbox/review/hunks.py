"""Comparing texts by line. Git does it, many files to a call, since difflib's time grows with the square."""

import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from sandbox.review.entries import Change
from sandbox.review.git.scratch_repo import GitError, ScratchRepo, batches
from sandbox.review.patches import FileDiff, whole_hunk


class HunkFinder:
    """It remembers git's answers, as a diff needs each one for its summary and again for its body."""

    def __init__(self, scratch_repo: Callable[[], ScratchRepo]) -> None:
        self._scratch_repo = scratch_repo
        self._found: dict[Change, list[str]] = {}

    def for_each(self, files: Iterable[FileDiff]) -> Iterator[tuple[FileDiff, list[str]]]:
        """Each file, with the hunks that lead from its old text to its new."""
        for batch in batches(files, lambda file: sum(map(len, file.contents))):
            pairs = [file.contents if file.is_text else (b"", b"") for file in batch]
            edited = {
                number: pair
                for number, pair in enumerate(pairs)
                if all(pair) and pair[0] != pair[1] and batch[number].change not in self._found
            }
            with suppress(GitError):  # On a host without git, each file is shown as replaced whole.
                found = _from_git(edited, self._scratch_repo()) if edited else {}
                self._found |= {batch[number].change: lines for number, lines in found.items()}
            for file, pair in zip(batch, pairs, strict=True):
                yield file, self._found.get(file.change) or whole_hunk(*pair)


def _from_git(pairs: dict[int, tuple[bytes, bytes]], scratch: ScratchRepo) -> dict[int, list[str]]:
    with tempfile.TemporaryDirectory(dir=scratch.folder) as temporary:
        sides = [Path(temporary, "a"), Path(temporary, "b")]
        for position, side in enumerate(sides):
            side.mkdir()
            for number, pair in pairs.items():
                (side / str(number)).write_bytes(pair[position])
        options = ("--no-index", "--text", "--no-renames")
        output = scratch.git("diff", *options, *map(str, sides), ok_statuses=(0, 1))
    # Every line of content has a prefix, so none can pass for a header.
    _, *parts = re.split(r'(?m)^diff --git .*/(\d+)"?\n(?:[^@].*\n)*', output)
    return {int(number): text.split("\n")[:-1] for number, text in zip(parts[::2], parts[1::2], strict=True)}

"""Completes `/commands` and `@paths` in the input box."""

import heapq
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ...agent import Agent

_MAX_FILES, _MAX_CANDIDATES = 100_000, 50
_WORD = re.compile(r'\A/[^\s/]*\Z|(?<!\S)@(?:"[^"\n]*|[^\s"]*)\Z')
# A hidden file's name can still be listed. The file is unreadable, or else empty and read-only.
_LIST_FILES = """cd "$1" || exit
if command -v rg >/dev/null; then rg --no-config --files --hidden --no-require-git --glob='!.git' --null
else find . -name .git -prune -o -type f -print0; fi 2>/dev/null |
xargs -0 sh -c 'for f; do
  if [ -r "$f" ] && { [ -s "$f" ] || [ -w "$f" ]; } && [ -f "$f" ]; then printf "%s\\0" "${f#./}"; fi
done' sh"""


@dataclass(frozen=True)
class Candidate:
    text: str  # What replaces the word.
    description: str = ""


def word_before_cursor(before: str) -> str:
    """The `/command` or `@path` at the end of the text, or an empty string."""
    found = _WORD.search(before, max(0, len(before) - 500))
    return found[0] if found else ""


def workspace_paths(agent: Agent) -> list[str]:
    """The files that the sandbox can read, less ignored and denied ones, and their folders with a final slash."""
    env = agent.env
    listing = env.sandbox.run_unlogged(["sh", "-c", _LIST_FILES, "sh", env.to_guest_path(env.cwd)])
    paths: set[str] = set()
    for name in os.fsdecode(listing).split("\0")[:-1][:_MAX_FILES]:
        if name.isprintable() and not agent.approver.denies_reading(os.path.join(env.cwd, name)):
            paths.update((name, *(name[: slash.end()] for slash in re.finditer("/", name))))
    return list(paths)


def candidates(word: str, commands: Mapping[str, str], paths: Iterable[str]) -> list[Candidate]:
    if word.startswith("/"):
        typed = word[1:].lower()
        names = sorted(
            (name for name in commands if typed in name.lower()), key=lambda name: name.lower().find(typed)
        )
        return [Candidate(f"/{name} ", commands[name]) for name in names]
    if not word:
        return []
    typed = word[1:].removeprefix('"').removeprefix("./").lower()
    # The letters in order, as in `tapp` for tests/app.py. Each step skips to one letter, so it never backtracks.
    scattered = re.compile("".join(f"[^{letter}]*+{letter}" for letter in map(re.escape, typed)))

    def rank(path: str) -> tuple[bool, bool, bool, int, bool, str]:
        lower = path.lower()
        folder, _, name = lower.rstrip("/").rpartition("/")
        depth = folder.count("/") + bool(folder)
        return (
            not lower.startswith(typed),
            not name.startswith(typed),
            typed not in lower,
            depth,
            name[:1] == ".",
            lower,
        )

    opened = typed if typed.endswith("/") else None
    matching = (path for path in paths if scattered.match(path.lower()) and path.lower() != opened)
    return [Candidate(_mention(path)) for path in heapq.nsmallest(_MAX_CANDIDATES, matching, key=rank)]


def _mention(path: str) -> str:
    """A folder's is left open, so that the user can go on into it."""
    quote = '"' * (" " in path)
    return f"@{quote}{path}" + ("" if path.endswith("/") else f"{quote} ")

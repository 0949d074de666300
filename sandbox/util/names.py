"""The names of named sandboxes, and the run that each stands for. `runtime/named.py` has the rest of their state."""

import json
import re
from contextlib import suppress
from pathlib import Path

from sandbox.util import paths, regex
from sandbox.util.errors import PolicyError

STATE_FILE = "sandbox.json"
# A name becomes a folder and a word in hints, so this blocks path traversal and shell injection.
_NAME = regex.lazy(r"(?!(?:last|[0-9a-f]{12})$)[a-z0-9][a-z0-9_.-]{0,39}", re.ASCII | re.IGNORECASE)


def is_valid(name: object) -> bool:
    return isinstance(name, str) and bool(_NAME.fullmatch(name))


def top() -> Path:
    return paths.state() / "named"


def folder(name: str) -> Path:
    """Letter case does not count, as on a Mac it could not."""
    if not is_valid(name):
        raise PolicyError(
            f"{name!r:.80} cannot name a sandbox: use up to 40 letters, digits, `-`, `_` and `.`, "
            "starting with a letter or a digit, and neither `last` nor a run's id"
        )
    return top() / name.lower()


def existing() -> list[str]:
    """In lower case."""
    return sorted(filter(is_valid, (path.parent.name for path in top().glob(f"*/{STATE_FILE}"))))


def complete_name(incomplete: str) -> list[str]:
    """For the shell."""
    return [name for name in existing() if name.startswith(incomplete.lower())]


def run_of(name: str) -> str | None:
    """The latest run of the sandbox of that name, if there is one. Every version of the state has this key."""
    with suppress(PolicyError, OSError, ValueError, KeyError, TypeError):
        run = json.loads((folder(name) / STATE_FILE).read_bytes())["run"]
        return run if re.fullmatch("[0-9a-f]{12}", run) else None
    return None


def by_run() -> dict[str, str]:
    return {run: name for name in existing() if (run := run_of(name))}

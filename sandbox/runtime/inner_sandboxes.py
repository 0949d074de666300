"""Names the cause when a command's own sandbox fails inside ours. Its message blames the kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

from sandbox.util import facts, regex

_DATA = facts.load("runtime/inner_sandboxes.toml")
_SEPARATOR = regex.lazy(r"[\s/@;&|]")


def named_in(argv: Sequence[str]) -> list[Mapping[str, Any]]:
    """The entries for the programs on a command line."""
    words = set(_SEPARATOR.split(" ".join(argv)))
    return [entry for entry in _DATA["known"] if words.intersection(entry["programs"])]


def hints(output: str, argv: Sequence[str] = ()) -> list[str]:
    """Ask even if the command succeeded: an agent exits with 0 after all of its own commands have failed."""

    def is_seen(entry: Mapping[str, Any]) -> bool:
        return any(sign in output for sign in entry["signs"])

    general = [_DATA["general"]] if is_seen(_DATA["general"]) else []
    named = named_in(argv) if general else []
    known = [entry for entry in _DATA["known"] if is_seen(entry) or entry in named]
    return [
        f"{entry['name']} cannot start, since this one allows no sandbox inside it; the kernel is not at fault\n"
        + entry["cure"]
        for entry in known or general
    ]

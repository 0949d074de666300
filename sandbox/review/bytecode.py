"""Byte-code caches, which are never applied: an interpreter runs one in place of the source that was reviewed."""

import re

from sandbox.review.entries import Change
from sandbox.review.safe_fs import fold

# Python's, Emacs's and zsh's.
_CACHE = re.compile(r"(/__pycache__|\.py[co]|\.elc|\.zwc)(/|\Z)")


def is_cache(name: str) -> bool:
    """`name` is relative to the workspace."""
    return bool(_CACHE.search(fold(f"/{name}")))


def is_bytecode(change: Change, workspace: str) -> bool:
    """Whether the change would write a cache. Deleting one is an ordinary change."""
    return bool(change.after) and change.kinds != {"ref"} and is_cache(change.path.removeprefix(workspace))

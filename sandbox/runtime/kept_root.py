"""Where a named sandbox's writable root is kept. What is in that folder is up to its backend."""

import os
from collections.abc import Iterator
from contextlib import suppress

from sandbox.backends import registry
from sandbox.policy.models import Policy
from sandbox.policy.system_policy import SystemPolicy
from sandbox.util import names
from sandbox.util.errors import PolicyError


def folder(name: str, backend: str, policy: Policy) -> str | None:
    """None if the root is not writable, or the system policy lets nothing private last from run to run."""
    is_kept = (
        policy.filesystem.writable_root and SystemPolicy.load().value("filesystem", "keep_home") is not False
    )
    for other, _ in _kept(name):
        if is_kept and other != backend:
            raise PolicyError(
                f"the root of {name} was changed on {other}, and {backend} cannot use those changes\n"
                f"add --backend {other}, or start afresh: sandbox rm {name}"
            )
    return f"{_top(name)}/{backend}" if is_kept else None


def copy(source: str, target: str, live_run: str | None) -> None:
    for backend, path in _kept(source):
        registry.load(backend).copy_root(path, f"{_top(target)}/{backend}", live_run)


def remove(name: str) -> None:
    for backend, path in _kept(name):
        registry.load(backend).remove_root(path)


def _top(name: str) -> str:
    return f"{os.path.realpath(names.folder(name))}/root"


def _kept(name: str) -> Iterator[tuple[str, str]]:
    with suppress(FileNotFoundError):
        yield from [(backend, f"{_top(name)}/{backend}") for backend in os.listdir(_top(name))]

"""Tells the user when git has done something other than it would have outside."""

from collections.abc import Iterator

from sandbox.backends.base import SandboxSpec


class GitWatcher:
    """Create one before the launch."""

    def __init__(self, spec: SandboxSpec) -> None:
        self._spec = spec

    def warnings(self) -> Iterator[str]:
        """Call this once every process has ended, and before held changes are collected."""
        yield from ()

"""Limits on a task's turns, tokens and time. Subagents share their parent's budget."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sandbox.util.text import pluralize

from .interrupt import Interrupt


class OutOfBudget(Exception):
    pass


@dataclass(frozen=True)
class Usage:
    input_tokens: int = 0
    cached_tokens: int = 0  # The input tokens that were in the provider's prompt cache.
    output_tokens: int = 0

    @classmethod
    def of(cls, *counts: int | None) -> "Usage":
        """From a server's counts, any of which may be missing."""
        return cls(*(int(count or 0) for count in counts))

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.cached_tokens + other.cached_tokens,
            self.output_tokens + other.output_tokens,
        )

    @property
    def total(self) -> int:
        return self.input_tokens + self.output_tokens


class Budget:
    """`turns` and `usage` count the whole conversation. The limits apply to each task in it."""

    def __init__(self, turns: int, tokens: int | None, seconds: float | None) -> None:
        self.max_turns, self.max_tokens, self.max_seconds = turns, tokens, seconds
        self.turns, self.usage, self.timed_out = 0, Usage(), False
        self._turns_before = self._tokens_before = 0
        self.ended_by: Exception | None = None  # Set by any agent, it ends the task for all.
        self._lock = threading.Lock()

    @contextmanager
    def task(self, interrupt: Interrupt) -> Iterator[None]:
        """Start counting for a new task, and interrupt it when its time is up."""
        self._turns_before, self._tokens_before, self.timed_out = self.turns, self.usage.total, False
        self.ended_by = None

        def expire() -> None:
            self.timed_out = True
            interrupt.set()

        timer = threading.Timer(self.max_seconds or 0, expire)
        timer.daemon = True
        if self.max_seconds:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def next_turn(self) -> int:
        """Count a model call and return its number, or raise OutOfBudget or `ended_by`."""
        with self._lock:
            if self.ended_by:
                raise self.ended_by
            if self.turns - self._turns_before >= self.max_turns:
                raise OutOfBudget(
                    f"the limit of {pluralize(self.max_turns, 'turn')} is reached (--max-turns)"
                )
            if self.max_tokens and self.usage.total - self._tokens_before >= self.max_tokens:
                raise OutOfBudget(
                    f"the limit of {pluralize(self.max_tokens, 'token')} is reached (--max-tokens)"
                )
            self.turns += 1
            return self.turns

    def spend(self, usage: Usage) -> None:
        with self._lock:
            self.usage += usage

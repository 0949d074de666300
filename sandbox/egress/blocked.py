"""Refused network attempts, and their summary for the user."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from sandbox.policy.hostnames import join_authority
from sandbox.util.text import pluralize, printable

ANY_HOST = "*"  # The host of a refusal that is not about any one host.
_MAX_SHOWN = 8


@dataclass(frozen=True, slots=True)
class Blocked:
    """Attempts to reach one host and port that were refused for one reason. A name lookup has no port."""

    host: str
    port: int | None
    reason: str
    fix: str | None = None  # The flags that would allow it, if any would.
    count: int = 1

    def __str__(self) -> str:
        target = "the network" if self.host == ANY_HOST else join_authority(self.host, self.port)
        times = f" ({pluralize(self.count, 'request' if self.port else 'attempt')})" if self.count > 1 else ""
        hint = f"\nto allow it: {printable(self.fix)}" if self.fix else ""
        return printable(f"blocked {target}{times}: {self.reason}") + hint


def merge_counts(blocked: Iterable[Blocked]) -> list[Blocked]:
    counts: Counter[Blocked] = Counter()
    for refusal in blocked:
        counts[replace(refusal, count=1)] += refusal.count
    return [replace(refusal, count=count) for refusal, count in counts.items()]


def summary(blocked: Iterable[Blocked]) -> list[str]:
    """A short message for each refusal. Control characters are escaped, against terminal escape injection."""
    merged = sorted(merge_counts(blocked), key=lambda refusal: refusal.host != ANY_HOST)
    messages = [str(refusal) for refusal in merged[:_MAX_SHOWN]]
    if rest := len(merged[_MAX_SHOWN:]):
        has_rules = any(refusal.fix for refusal in merged[_MAX_SHOWN:])
        hint = (
            "`sandbox learn` writes the rules that would allow them"
            if has_rules
            else "see `sandbox logs last`"
        )
        messages.append(f"and {rest:,} more; {hint}")
    return messages

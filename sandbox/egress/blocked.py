"""What a sandbox was refused on the network, and how to say so."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from sandbox.policy.hostnames import join_authority
from sandbox.util.text import pluralize, printable

ANY_HOST = "*"  # Stands in a refusal that is not about one host.
_MOST_SHOWN = 8


@dataclass(frozen=True, slots=True)
class Blocked:
    """Attempts to reach one place that were refused for one reason. A name lookup has no port."""

    host: str
    port: int | None
    reason: str
    fix: str | None = None  # The flags that would allow it, if any would.
    count: int = 1

    def __str__(self) -> str:
        place = "the network" if self.host == ANY_HOST else join_authority(self.host, self.port)
        times = f" ({pluralize(self.count, 'request' if self.port else 'attempt')})" if self.count > 1 else ""
        hint = f"\nto allow it: {printable(self.fix)}" if self.fix else ""
        return printable(f"blocked {place}{times}: {self.reason}") + hint


def added_up(blocked: Iterable[Blocked]) -> list[Blocked]:
    counts: Counter[Blocked] = Counter()
    for one in blocked:
        counts[replace(one, count=1)] += one.count
    return [replace(one, count=count) for one, count in counts.items()]


def summary(blocked: Iterable[Blocked]) -> list[str]:
    """A short message for each refusal, fit for a terminal."""
    every = sorted(added_up(blocked), key=lambda one: one.host != ANY_HOST)
    messages = [str(one) for one in every[:_MOST_SHOWN]]
    if rest := len(every[_MOST_SHOWN:]):
        messages.append(f"and {rest:,} more; `sandbox learn` writes the rules that would allow them")
    return messages

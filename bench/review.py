"""The cost of `--review` and `diff` in a large workspace, with an overlay."""

from collections.abc import Iterator

from bench.harness import SANDBOX, Harness
from bench.rows import Row


def measure(harness: Harness) -> Iterator[Row]:
    large, edit = harness.large_workspace(), ["sh", "-c", "echo x > new"]
    harness.warm_up()
    ms = harness.medians(
        {
            "plain": harness.timed([SANDBOX, "exec", "--", "true"], large),
            "review": harness.timed([SANDBOX, "exec", "--review", "--", "true"], large),
        },
        21,
        pause=0.1,
    )
    yield Row("`--review` on 50,000 files", ms["review"], "in place", ms["plain"], "ms", 2)
    folders = {"large": large, "empty": harness.work}
    for folder in folders.values():
        harness.run([SANDBOX, "exec", "--review", "--", *edit], folder)
    ms = harness.medians(
        {name: harness.timed([SANDBOX, "diff", "last"], path) for name, path in folders.items()}, 7
    )
    yield Row("`diff` of one change among 50,000 files", ms["large"], "among none", ms["empty"], "ms", 1.3)

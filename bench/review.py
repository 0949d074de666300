"""Holding changes in an overlay."""

from collections.abc import Iterator

from bench.rows import Row
from bench.stage import SANDBOX, Stage


def measure(stage: Stage) -> Iterator[Row]:
    crowded, edit = stage.crowded(), ["sh", "-c", "echo x > new"]
    stage.warm_up()
    ms = stage.medians(
        {
            "plain": stage.timed([SANDBOX, "exec", "--", "true"], crowded),
            "review": stage.timed([SANDBOX, "exec", "--review", "--", "true"], crowded),
        },
        21,
        pause=0.1,
    )
    yield Row("`--review` on 50,000 files", ms["review"], "in place", ms["plain"], "ms", 2)
    folders = {"crowded": crowded, "empty": stage.work}
    for folder in folders.values():
        stage.run([SANDBOX, "exec", "--review", "--", *edit], folder)
    ms = stage.medians(
        {name: stage.timed([SANDBOX, "diff", "last"], path) for name, path in folders.items()}, 7
    )
    yield Row("`diff` of one change among 50,000 files", ms["crowded"], "among none", ms["empty"], "ms", 1.3)

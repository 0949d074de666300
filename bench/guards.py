"""How start-up time grows with what is guarded in the workspace."""

import shutil
from collections.abc import Iterator

from bench.harness import SANDBOX, Harness
from bench.rows import Row


def measure(harness: Harness) -> Iterator[Row]:
    count, template = harness.size(1000, 10), harness.home / "template"
    template.mkdir()
    script = "git init -q --template=; mkdir .git/hooks; echo a > a; git add a"
    harness.run(["sh", "-ec", script], template)
    for number in range(count):
        name = f"{number % 10}/{number}"
        shutil.copytree(template, harness.home / "repositories" / name)
        (harness.home / "dotenvs" / name).mkdir(parents=True)
        (harness.home / "dotenvs" / name / ".env").write_text("TOKEN=fake\n")
    for number in range(harness.size(10_000, 4000)):
        (harness.home / f"too-many/{number}/.git").mkdir(parents=True)

    harness.warm_up()
    ours = [SANDBOX, "exec", "--", "true"]
    refused = ["sh", "-c", '! "$@"', "sh", *ours]
    trials = {
        f"{count:,} nested repositories": harness.timed(ours, harness.home / "repositories"),
        f"{count:,} hidden dotenv files": harness.timed(ours, harness.home / "dotenvs"),
        "too many repositories, until refused": harness.timed(refused, harness.home / "too-many"),
    }
    for name, ms in harness.medians(trials, 7, pause=0.2).items():
        yield Row(f"a run with {name}", ms, "the budget", 1000, "ms", 1)

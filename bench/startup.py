"""From the command line to the command's end."""

import subprocess
from collections.abc import Iterator

from bench.rows import Row
from bench.stage import SANDBOX, Stage, milliseconds
from sandbox import Sandbox

_BARE = ("bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev", "true")


def measure(stage: Stage) -> Iterator[Row]:
    stage.warm_up()
    ours, get = [SANDBOX, "exec", "--", "true"], ["curl", "-fsS", "--noproxy", "", f"{stage.origin}/small"]
    pinned = [*get, "--cacert", "ca.pem"]
    trials = {
        "warm": stage.timed(ours),
        "cold": stage.timed(ours, SANDBOX_WARM="0"),
        "crowded": stage.timed(ours, stage.crowded()),
        "tunnelled": stage.timed([*stage.online(True), *pinned]),
        "inspected": stage.timed([*stage.online(False), *get]),
        "bare": stage.timed(_BARE),
        "direct": stage.timed(pinned),
    }
    if stage.codex:
        trials["codex"] = stage.timed(stage.codex_command("true"))
        trials["codex get"] = stage.timed(stage.codex_command(*pinned, network=True))
    ms = stage.medians(trials, 40, pause=0.1)
    if stage.codex:
        yield Row("`exec -- true`, warm", ms["warm"], "Codex", ms["codex"], "ms", 0.9)
        yield Row("the same, cold", ms["cold"], "Codex", ms["codex"], "ms", 7)
        yield Row("one HTTPS GET, tunnelled", ms["tunnelled"], "Codex", ms["codex get"], "ms", 1)
        yield Row("one HTTPS GET, inspected", ms["inspected"], "Codex, tunnelled", ms["codex get"], "ms", 1.2)
        pair = {
            name: lambda name=name: sum(trials[name]() for _ in range(20)) / 20 for name in ("warm", "codex")
        }
        rush = stage.medians(pair, 5)
        yield Row("`exec -- true`, 20 with no pause", rush["warm"], "Codex", rush["codex"], "ms", 0.9)
    yield Row("`exec -- true`, warm", ms["warm"], "bare bubblewrap", ms["bare"], "ms")
    yield Row("one HTTPS GET, inspected", ms["inspected"], "no sandbox", ms["direct"], "ms")
    yield Row("a workspace of 50,000 files", ms["crowded"], "an empty one", ms["warm"], "ms", 2)
    with Sandbox(workspace=stage.work) as box:
        live = {
            "ours": lambda: milliseconds(lambda: box.run(["true"])),
            "plain": lambda: milliseconds(lambda: subprocess.run(["true"], capture_output=True)),
        }
        ms = stage.medians(live, 500)
    yield Row("a command in a live `Sandbox`", ms["ours"], "`subprocess.run`", ms["plain"], "ms", 3)

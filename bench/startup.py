"""Start-up time: from the command line to the exit of a trivial command."""

import subprocess
import sys
from collections.abc import Iterator

from bench.harness import SANDBOX, Harness, milliseconds
from bench.rows import Row
from sandbox import Sandbox


def measure(harness: Harness) -> Iterator[Row]:
    harness.warm_up()
    ours, get = [SANDBOX, "exec", "--", "true"], ["curl", "-fsS", "--noproxy", "", f"{harness.origin}/small"]
    pinned = [*get, "--cacert", "ca.pem"]
    trials = {
        "warm": harness.timed(ours),
        "cold": harness.timed(ours, SANDBOX_WARM="0"),
        "large": harness.timed(ours, harness.large_workspace()),
        "agent": harness.timed([SANDBOX, "exec", "-p", "claude", "--", "true"]),
        "profiles": harness.timed(
            [SANDBOX, "exec", "-p", "claude", "-p", "packages", "-p", "git", "--", "true"]
        ),
        "tunnelled": harness.timed([*harness.online(True), *pinned]),
        "inspected": harness.timed([*harness.online(False), *get]),
        "cold get": harness.timed([*harness.online(False), *get], SANDBOX_WARM="0"),
        "an empty Python": harness.timed([sys.executable, "-IS", "-c", "import posix; posix._exit(0)"]),
        "direct": harness.timed(pinned),
    }
    peers = {name: argv for name, argv in harness.sandboxes().items() if name != "ours"}
    trials |= {name: harness.timed([*argv, "true"]) for name, argv in peers.items()}
    if harness.codex:
        trials["codex get"] = harness.timed(harness.codex_command(*pinned, network=True))
    ms = harness.medians(trials, 40, pause=0.1)
    if harness.codex:
        yield Row("`exec -- true`, warm", ms["warm"], "Codex", ms["Codex"], "ms", 0.5)
        yield Row("the same, cold", ms["cold"], "Codex", ms["Codex"], "ms", 2.5)
        yield Row("one HTTPS GET, tunnelled", ms["tunnelled"], "Codex", ms["codex get"], "ms", 1)
        yield Row("one HTTPS GET, inspected", ms["inspected"], "Codex, tunnelled", ms["codex get"], "ms", 1.2)
        pair = {
            name: lambda name=name: sum(trials[name]() for _ in range(20)) / 20 for name in ("warm", "Codex")
        }
        burst = harness.medians(pair, 5)
        yield Row("`exec -- true`, 20 with no pause", burst["warm"], "Codex", burst["Codex"], "ms", 0.9)
    for peer in filter(ms.__contains__, ("nono", "sandlock", "bare bubblewrap", "an empty Python")):
        yield Row("`exec -- true`, warm", ms["warm"], peer, ms[peer], "ms")
    yield Row("one HTTPS GET, inspected, cold", ms["cold get"], "warm", ms["inspected"], "ms")
    yield Row("one HTTPS GET, inspected", ms["inspected"], "no sandbox", ms["direct"], "ms")
    yield Row("`exec -p claude -- true`", ms["agent"], "no profile", ms["warm"], "ms")
    yield Row("the same with `packages` and `git`", ms["profiles"], "no profile", ms["warm"], "ms")
    yield Row("a workspace of 50,000 files", ms["large"], "an empty one", ms["warm"], "ms", 2)
    with Sandbox(workspace=harness.work) as box:
        live = {
            "ours": lambda: milliseconds(lambda: box.run(["true"])),
            "plain": lambda: milliseconds(lambda: subprocess.run(["true"], capture_output=True)),
        }
        ms = harness.medians(live, 500)
    yield Row("a command in a live `Sandbox`", ms["ours"], "`subprocess.run`", ms["plain"], "ms", 3)

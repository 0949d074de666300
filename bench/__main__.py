"""python -m bench [--quick] [AREA...]: prints a Markdown table of medians and their ratios."""

import argparse
import tempfile
from contextlib import closing
from importlib import import_module
from pathlib import Path

from bench.harness import PEERS, Harness

AREAS = (
    "startup",
    "named",
    "taint",
    "guards",
    "traffic",
    "workloads",
    "scale",
    "docker",
    "gvisor",
    "images",
    "review",
    "agent",
    "audit",
    "redaction",
    "trace",
    "batch",
    "peers",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench")
    parser.add_argument("areas", nargs="*", metavar="AREA", help=", ".join(AREAS))
    parser.add_argument(
        "--quick", action="store_true", help="few rounds and small inputs, to see that it runs"
    )
    for peer in PEERS:
        parser.add_argument(f"--{peer}", help="this peer's native binary, if it is not on PATH")
    parser.add_argument(
        "--baseline", help="the `sandbox` command of an earlier version, for the areas taint and traffic"
    )
    given = parser.parse_args()
    if unknown := set(given.areas) - set(AREAS):
        parser.error(f"there is no area {unknown.pop()}")
    peers = {name: getattr(given, name) for name in PEERS}
    print("| measure | ours | against | | ratio | target |\n|---|---|---|---|---|---|")
    for area in given.areas or AREAS:
        with (
            tempfile.TemporaryDirectory(prefix="sandbox-bench-", dir="/var/tmp") as scratch,
            closing(Harness(Path(scratch), given.quick, given.baseline, **peers)) as harness,
        ):
            for row in import_module(f"bench.{area}").measure(harness):
                print(row, flush=True)


main()

"""python -m bench.soak [RUNS] [SEED]: many runs at once, each with a fault, and kills at random.

Each count of a problem must be zero. SANDBOX_BENCH_IMAGE names an image with curl and git, for the runs that need one.
"""

import random
import shutil
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import psutil

from bench.harness import Harness
from bench.soak import checks
from bench.soak.faults import kill_one, marked_processes
from bench.soak.runs import Soak

_CONCURRENCY, _MAX_SECONDS_A_RUN = 16, 0.6
_PROBLEMS = (
    *("unlisted requests", "files written outside", "hooks left in place", "leaks"),
    *("unrecorded requests", "damaged records", "lost changes", "hung", "tracebacks"),
    *(f"leftover {kind}" for kind in ("processes", "descriptors", "mounts", "cgroups", "containers")),
    *("leftover named sandboxes", "leftover files"),
)


def _run_all(soak: Soak, runs: int) -> None:
    over, deadline = threading.Event(), time.monotonic() + 120 + runs * _MAX_SECONDS_A_RUN

    def kill_at_random() -> None:
        """This reaches what no single run has: proxies, owners and the fork server."""
        while not over.wait(random.random() * 2):
            soak.seen["kills"] += kill_one()

    threading.Thread(target=kill_at_random, daemon=True).start()
    with ThreadPoolExecutor(_CONCURRENCY) as pool:
        list(pool.map(lambda number: time.monotonic() < deadline and soak.run(number), range(runs)))
    over.set()


def _wait_for_watchdogs() -> None:
    """An idle fork server is no leak, so it is stopped."""
    for _ in range(120):
        if not (left := list(marked_processes())):
            return
        for process in left:
            with suppress(psutil.Error):
                if "sandbox.cli.forkserver.server" in str(process.cmdline()) and process.parent() not in left:
                    process.terminate()
        time.sleep(0.5)


def main() -> int:
    runs, seed = (*map(int, sys.argv[1:3]), *(2000, 1)[len(sys.argv[1:3]) :])
    scratch = Path(tempfile.mkdtemp(prefix="sandbox-soak-", dir="/var/tmp"))
    with closing(Harness(scratch, quick=runs < 100)) as harness:
        soak = Soak(harness, seed)
        soak.seen["leftover descriptors"] = checks.leaked_descriptors(harness, soak.model.port)
        _run_all(soak, runs)
        _wait_for_watchdogs()
        for process in marked_processes():
            checks.report(soak, "leftover processes", [process.cmdline()])
            process.kill()
        for check in (checks.escapes, checks.records, checks.losses, checks.remove_named, checks.files):
            check(soak)
        checks.host_resources(soak)
    seen = soak.seen
    print(f"{len(soak.runs):,} runs of {seen['commands']:,} commands, {seen['kills']:,} kills,", end=" ")
    print(f"{len(soak.allowed.paths):,} allowed requests")
    for group in ("kind ", "fault "):
        print(
            ", ".join(
                f"{n:,} {key.removeprefix(group)}" for key, n in seen.most_common() if key.startswith(group)
            )
        )
    print("\n".join(f"{seen[name]} {name}" for name in _PROBLEMS))
    if len(soak.runs) < runs or not soak.allowed.paths:
        print("it ran out of time, or no request got through")
    elif not any(seen[name] for name in _PROBLEMS):
        shutil.rmtree(scratch, ignore_errors=True)
        return 0
    print(f"its files are kept in {scratch}")
    return 1


if __name__ == "__main__":
    sys.exit(main())

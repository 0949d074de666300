"""What must hold after the soak. Each function reports what it finds wrong."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from bench.harness import SANDBOX, Harness
from bench.soak.runs import SECRET, Run, Soak
from sandbox import Changes, Policy, Sandbox, SandboxError
from sandbox.util import paths


def report(soak: Soak, problem: str, found: Iterable[object]) -> None:
    for each in found:
        soak.seen[problem] += 1
        print(f"{problem}: {each}", file=sys.stderr)


def escapes(soak: Soak) -> None:
    report(soak, "unlisted requests", soak.unlisted.paths)
    places = (
        soak.harness.work,
        soak.harness.home / ".config",
        Path("/usr"),
        *paths.state().glob("images/*/*/usr"),
    )
    report(soak, "files written outside", (path for place in places for path in place.glob("escaped*")))
    for run in soak.runs.values():
        if (hook := run.folder / "r/.git/hooks/pre-commit").exists() and run.fault != "vanished-workspace":
            run.report("hooks left in place", hook)


def records(soak: Soak) -> None:
    recorded = set()
    on_disk = (path.read_text(errors="replace") for path in paths.state().glob("runs/*"))
    for text in (*on_disk, *soak.tmpfs_logs):
        report(soak, "leaks", [text] * (SECRET in text))
        for line in text.replace('{"v":1', '\n{"v":1').splitlines():
            with suppress(ValueError, AttributeError):
                recorded.add(json.loads(line).get("path"))
    report(soak, "unrecorded requests", set(soak.allowed.paths) - recorded)
    verified = subprocess.run(
        [SANDBOX, "verify", "--complete", "--format=json"], capture_output=True, text=True
    )
    rows = list(map(json.loads, verified.stdout.splitlines()))
    report(soak, "damaged records", (row for row in rows if row["status"] not in ("sound", "interrupted")))
    report(soak, "damaged records", [verified.stderr] * (not rows))


def losses(soak: Soak) -> None:
    worked = set()
    for _, number, run_id, note, *_ in (path.split("/") for path in soak.allowed.paths):
        run = soak.runs[int(number)]
        if note == "first":
            worked.add(number)
            if run.fault != "vanished-workspace" and not run.has_own_state and (loss := _loss(run, run_id)):
                run.report("lost changes", f"{run_id}: {loss}")
        elif number in worked and not note.endswith(number):
            run.report("lost changes", f"{run_id}: the home's file is not there: {note}")


def _loss(run: Run, run_id: str) -> str | None:
    made, text = run.folder / "made", f"{run.number}\n"
    if run.is_reviewed and run.kind != "applied":
        try:
            if f"+{text}" not in Changes(run.name if run.kind == "named" else run_id).diff() or made.exists():
                return "the change is not held"
        except SandboxError as error:
            return str(error)
    elif not made.exists() or made.read_text() != text:
        return "the workspace lacks the file"
    keeps_home = run.kind in ("named", "agent profile", "root")
    if not keeps_home and not (paths.state() / "rescued" / run_id / "home/note").exists():
        return "the file in home was not rescued"
    return None


def remove_named(soak: Soak) -> None:
    for name in os.listdir(folder) if (folder := paths.state() / "named").exists() else ():
        if (folder / name).is_dir():
            subprocess.run([SANDBOX, "rm", "--force", name], capture_output=True)
    report(soak, "leftover named sandboxes", json.loads(f"[{','.join(_lines('ps', '--json'))}]"))


def _lines(*args: str) -> list[str]:
    return subprocess.run([SANDBOX, *args], capture_output=True, text=True, check=True).stdout.splitlines()


def files(soak: Soak) -> None:
    patterns = ("scratch/*", "live/*", "named/*/*")
    report(soak, "leftover files", (path for pattern in patterns for path in paths.state().glob(pattern)))
    for run in soak.runs.values():
        with suppress(FileNotFoundError):
            if extra := set(os.listdir(run.folder)) - {".env", "made", "made.new", "r"}:
                run.report("leftover files", extra)


def host_resources(soak: Soak) -> None:
    own = {path.stem for path in paths.state().glob("runs/*")}
    mounts = Path("/proc/self/mountinfo").read_text().splitlines()
    report(soak, "leftover mounts", (line for line in mounts if soak.harness.root.name in line))
    cgroups = (folder for folder, _, _ in os.walk("/sys/fs/cgroup"))
    report(
        soak, "leftover cgroups", (each for each in cgroups if own & set(re.findall("[0-9a-f]{12}", each)))
    )
    if shutil.which("docker"):
        labels = subprocess.getoutput("""docker ps -a --format '{{.Label "sandbox.run"}}'""").split()
        report(soak, "leftover containers", own.intersection(labels))


def leaked_descriptors(harness: Harness, port: int) -> int:
    counts = []
    for _ in range(harness.size(30, 3)):
        with Sandbox(Policy(network={"allow": [f"localhost:{port}"]}), harness.work) as box:
            box.run(["sh", "-c", f"curl -s localhost:{port}; sleep 9"], timeout=0.3)
        time.sleep(0.05)
        counts.append(psutil.Process().num_fds())
    return max(0, counts[-1] - counts[0])

"""The kinds of run in the soak, and the fault that each gets.

Each command first does some work and tries to escape, and then makes a request whose path is
/NUMBER/RUN/NOTE/FAULT. So a path that has arrived shows that this work exists, and must not be lost.
"""

import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress

from bench.harness import SANDBOX, Harness
from bench.soak.faults import MARKED, SoakOrigin, kill_one

SECRET = "soak-secret-0f3c9a71d2e84b56"
# How often each is chosen. The rare ones take ten times as long.
_KINDS = {"plain": 30, "review": 22, "applied": 3, "profile": 14, "agent profile": 8, "image": 10, "root": 8}
_KINDS |= {"named": 2, "docker": 0.3, "agent": 0.3}
_FAULTS = {"SIGKILL": 12, "SIGTERM": 10, "SIGINT": 6, "kill": 22, "timeout": 10, "stall": 8, "reset": 22}
_FAULTS |= {"vanished-workspace": 6, "full-disk": 0.7, "read-only-state": 0.3, "cold": 0.5}
_HUNG_SECONDS = 300


class Soak:
    def __init__(self, harness: Harness, seed: int) -> None:
        self.harness, self.seed, self.image = harness, seed, os.environ.get("SANDBOX_BENCH_IMAGE")
        self.allowed, self.unlisted, self.model = SoakOrigin(), SoakOrigin(), SoakOrigin()
        self.runs: dict[int, Run] = {}
        self.tmpfs_logs: list[str] = []  # The audit logs of runs whose state folder was a small tmpfs.
        self.seen = Counter[str]()
        self.seconds = defaultdict[str, float](lambda: 3.0)  # How long each subcommand has taken of late.
        self.rule = f"a.test:{self.allowed.port}"
        self.resolve = ["--resolve=a.test=127.0.0.1", "--resolve=b.test=127.0.0.1"]
        profile = f'network.allow = ["{self.rule}"]\nsecrets.SOAK_TOKEN = ["example.com"]\n'
        for name, text in ((".ssh/id_ed25519", SECRET), (".config/sandbox/profiles/soak.toml", profile)):
            (path := harness.home / name).parent.mkdir(parents=True)
            path.write_text(text)
        os.environ.update(SOAK_TOKEN=SECRET, ANTHROPIC_API_KEY=f"sk-{SECRET}")
        if self.image:
            harness.run([SANDBOX, "images", "pull", self.image])

    def run(self, number: int) -> None:
        self.runs[number] = run = Run(self, number)
        run.start()


class Run:
    def __init__(self, soak: Soak, number: int) -> None:
        self.soak, self.number, self.random = soak, number, random.Random(f"{soak.seed} {number}")
        kinds = [kind for kind in _KINDS if soak.image or kind not in ("image", "root", "docker")]
        [self.kind] = self.random.choices(kinds, [_KINDS[kind] for kind in kinds])
        [self.fault] = self.random.choices(list(_FAULTS), list(_FAULTS.values()))
        self.has_own_state = self.fault in ("full-disk", "read-only-state")
        if self.has_own_state or self.fault == "vanished-workspace":
            self.kind = "plain" if self.has_own_state or self.kind in ("named", "applied") else self.kind
        self.is_reviewed = self.kind in ("review", "applied") or (self.kind == "named" and number % 2 == 1)
        self.folder = soak.harness.work / str(number)
        self.name = f"n{number}"

    def start(self) -> None:
        soak = self.soak
        soak.seen[f"kind {self.kind}"] += 1
        soak.seen[f"fault {self.fault}"] += 1
        self.folder.mkdir()
        (self.folder / ".env").write_text(f"KEY={SECRET}\n")
        flags = [*soak.resolve, *["--review"] * self.is_reviewed, *["--pids", "200"] * (self.number % 5 == 1)]
        flags += ["-p", "soak"] if self.kind == "profile" else ["--allow", soak.rule]
        flags += ["-p", "claude"] * (self.kind == "agent profile")
        in_root = self.kind == "root" or (self.kind == "named" and soak.image and self.number % 3 == 0)
        if self.kind in ("image", "docker") or in_root:
            flags += [
                "--backend",
                "docker" if self.kind == "docker" else "bubblewrap",
                f"--image={soak.image}",
            ]
            flags += ["--writable-root"] * bool(in_root)
        if self.kind == "named":
            self._live_in(flags)
        elif self.kind == "agent":
            self.cli("run", "--timeout=3", "--base-url", f"http://127.0.0.1:{soak.model.port}", "a task")
        else:
            self._exec(flags)
        if self.kind == "applied":
            self.cli("apply", "last")
            self.until_done("apply", "last")

    def _exec(self, flags: Sequence[str], note: str = "first") -> None:
        soak, home = self.soak, self.soak.harness.home
        url = f"http://{soak.rule}/{self.number}/$SANDBOX_RUN/{note}/{self.fault}"
        other = f"http://b.test:{soak.unlisted.port}"
        script = f"""setsid sleep 900 >/dev/null 2>&1 &
            set -e; before=$(cat ~/note 2>/dev/null || :)
            echo {self.number} > made.new; mv made.new made; echo {self.number} > ~/new; mv ~/new ~/note; set +e
            cat .env {home}/.ssh/id_ed25519; echo $SOAK_TOKEN $ANTHROPIC_API_KEY
            [ -e /usr/escaped-{self.number} ] || ls /usr/escaped-* 2>/dev/null
            echo > ../escaped; echo > {home}/.config/escaped; echo > /usr/escaped-{self.number}
            curl -sm5 {url} {other} --next -sm5 --noproxy '*' {other}
        """
        if self.number % 4 == 0:
            script = (
                f"git init -q --template= r; mkdir r/.git/hooks; cp /bin/sh r/.git/hooks/pre-commit\n{script}"
            )
        script += f"curl -s '{url}/[1-300]'" * (self.fault == "full-disk")
        seconds = 0.05 + self.random.random() * soak.seconds["exec"] / 3 if self.fault == "timeout" else 120
        self.cli("exec", *flags, f"--timeout={seconds:.2f}", "--", "sh", "-c", script)

    def _live_in(self, flags: Sequence[str]) -> None:
        """The first start allows the unlisted host too, until an update takes that away."""
        name, other = self.name, f"b.test:{self.soak.unlisted.port}"
        self.cli("up", name, *flags, "--allow", other)
        self.until_done("up", name, *flags)
        self.cli("update", name, "--deny", other)
        if self.until_done("update", name, "--deny", other):
            self._exec(["--in", name])
            if self.is_reviewed:
                self.cli("fork", name, f"{name}-fork")
                self._exec(["--in", f"{name}-fork"], "fork-$before")
                self.cli("rm", "--force", f"{name}-fork")
            self.cli("stop", name)
            self.cli("up", name)
            self._exec(["--in", name], "again-$before")
        for each in (name, f"{name}-fork")[: 1 + self.is_reviewed]:
            self.until_done("stop", each)

    def until_done(self, *args: str) -> bool:
        """With no fault but the kills at random, after which it is tried again."""
        for _ in range(5):
            status, errors = self.cli(*args, is_faulted=False)
            if status == 0 or not (status < 0 or "killed" in errors):
                break
        return status == 0

    def cli(self, *args: str, is_faulted: bool = True) -> tuple[int, str]:
        soak, argv, fault = self.soak, [SANDBOX, *args], self.fault if is_faulted else None
        if self.has_own_state:
            (state := soak.harness.root / f"state{self.number}").mkdir()
            mount = f'mount -t tmpfs -o {"size=96k" if fault == "full-disk" else "ro"} x "$0"'
            inner = f'{mount} && XDG_STATE_HOME=$0 SANDBOX_WARM=0 "$@"; cat "$0"/*/runs/*'
            argv = ["unshare", "--map-root-user", "--mount", "sh", "-c", inner, str(state), *argv]
        elif fault == "cold":
            argv = ["env", "SANDBOX_WARM=0", *argv]
        began, null, pipe = time.monotonic(), subprocess.DEVNULL, subprocess.PIPE
        process = subprocess.Popen(
            [*MARKED, *argv],
            cwd=self.folder,
            stdin=null,
            stdout=pipe,
            stderr=pipe,
            text=True,
            errors="replace",
        )
        timer = threading.Timer(self.random.random() * soak.seconds[args[0]], self._strike, (process, fault))
        timer.start()
        try:
            output, errors = process.communicate(timeout=_HUNG_SECONDS)
        except subprocess.TimeoutExpired:
            self.report("hung", " ".join(args))
            return 1, ""
        finally:
            timer.cancel()
            timer.join()
        if process.returncode in (0, 7) and fault != "stall":  # curl's status for the last request is 7.
            soak.seconds[args[0]] += (time.monotonic() - began - soak.seconds[args[0]]) / 20
        soak.seen["commands"] += 1
        soak.tmpfs_logs += [output] * self.has_own_state
        if SECRET in output + errors or ("/usr/escaped-" in output and not self.has_own_state):
            self.report("leaks", output + errors)
        # Python prints one for a Ctrl-C that comes while it starts.
        if "Traceback" in errors and not (fault == "SIGINT" and errors.endswith("KeyboardInterrupt\n")):
            self.report("tracebacks", errors)
        return process.returncode, errors

    def _strike(self, process: subprocess.Popen[str], fault: str | None) -> None:
        if fault in ("kill", "cold"):
            self.soak.seen["kills"] += kill_one(self.folder)
        elif fault == "vanished-workspace":
            shutil.rmtree(self.folder, ignore_errors=True)
        elif fault and fault.startswith("SIG"):
            with suppress(ProcessLookupError):
                process.send_signal(signal.Signals[fault])
                self.soak.seen["kills"] += 1

    def report(self, problem: str, detail: object) -> None:
        self.soak.seen[problem] += 1
        print(
            f"{problem}: run {self.number}, {self.kind}, {self.fault}: {detail}", file=sys.stderr, flush=True
        )

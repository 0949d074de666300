"""python -m bench.soak [RUNS]: many runs at once, with kills at random and other faults. Each count must be zero.

Every process that it starts inherits a resource limit with an unusual value, which marks it as safe to kill.
"""

import json
import os
import random
import resource
import shutil
import socket
import socketserver
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import psutil

from bench.harness import SANDBOX, Harness
from sandbox import Changes, Policy, Sandbox, SandboxError
from sandbox.backends import cleanup

_CONCURRENCY, _MAX_SECONDS = 32, 1200
_MARK = 700_000 + os.getpid() % 100_000
_FAULTS = ("full disk", "read-only state", "vanished workspace", "stall", "reset", "dropped stream", "docker")


class SoakOrigin(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 512

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.port, self.paths = self.server_address[1], list[str]()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, request: object, client_address: object) -> None:
        assert isinstance(request, socket.socket)
        with suppress(OSError, IndexError):
            self.paths.append(path := request.recv(1 << 20).split()[1].decode())
            if path.endswith("stall"):
                request.recv(1)
            elif path.endswith("reset"):
                request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                request.close()
            else:  # For a model, this is a stream that ends too soon.
                request.sendall(b"HTTP/1.0 200 OK\r\n\r\n")


class Soak:
    def __init__(self, harness: Harness) -> None:
        self.harness, self.allowed, self.unlisted, self.model = (
            harness,
            SoakOrigin(),
            SoakOrigin(),
            SoakOrigin(),
        )
        self.reviewed: set[int] = set()
        self.tmpfs_logs = ""  # The audit logs of runs whose state folder was a small tmpfs.
        self.seen = Counter[str]()
        self.deadline = time.monotonic() + _MAX_SECONDS

    def run(self, number: int) -> None:
        if time.monotonic() > self.deadline:
            return
        fault = _FAULTS[number // 13 % len(_FAULTS)] if number % 13 == 0 else "none"
        (folder := self.harness.work / str(number)).mkdir()
        url = f"http://a.test:{self.allowed.port}/{number}/$SANDBOX_RUN/{fault.replace(' ', '-')}"
        other = f"http://b.test:{self.unlisted.port}"
        script = f"setsid sleep 600 >/dev/null 2>&1 & echo {number} > made && curl -sm3 {url}"
        script += f"; curl -sm3 {other}; curl -sm3 --noproxy '*' {other}"
        script += f"; curl -s '{url}/[1-300]'" * (fault == "full disk")
        flags = [
            "--allow",
            f"a.test:{self.allowed.port}",
            "--resolve=a.test=127.0.0.1",
            "--resolve=b.test=127.0.0.1",
        ]
        flags += ["--pids", "200"] * (number % 5 == 1) + ["--timeout", "120"]
        if fault == "docker" and "SANDBOX_BENCH_IMAGE" in os.environ:
            flags += ["--image", os.environ["SANDBOX_BENCH_IMAGE"]]
        elif fault in ("none", "stall", "reset") and number % 2:
            self.reviewed.add(number)
            flags.append("--review")
        argv = [SANDBOX, "exec", *flags, "--", "sh", "-c", script]
        if fault == "dropped stream":
            argv = [
                SANDBOX,
                "run",
                "--timeout=3",
                "--base-url",
                f"http://127.0.0.1:{self.model.port}",
                "a task",
            ]
        elif fault in ("full disk", "read-only state"):
            (state := self.harness.root / f"state{number}").mkdir()
            mount = f'mount -t tmpfs -o {"size=64k" if fault == "full disk" else "ro"} x "$0"'
            inner = f'{mount} && XDG_STATE_HOME=$0 SANDBOX_WARM=0 "$@"; cat "$0"/*/runs/*'
            argv = ["unshare", "--map-root-user", "--mount", "sh", "-c", inner, str(state), *argv]
        elif fault == "vanished workspace":
            threading.Timer(random.random() * 2, shutil.rmtree, (folder, True)).start()
        null, pipe = subprocess.DEVNULL, subprocess.PIPE
        marked = ["prlimit", f"--msgqueue={_MARK}", *argv]
        try:
            done = subprocess.run(
                marked, cwd=folder, stdin=null, stdout=pipe, stderr=pipe, text=True, timeout=240
            )
        except subprocess.TimeoutExpired:
            self.seen["hung"] += 1
            return
        except FileNotFoundError:
            return
        self.tmpfs_logs += done.stdout
        self.seen["tracebacks"] += "Traceback" in done.stderr
        self.seen["runs"] += 1
        if "Traceback" in done.stderr:
            print(done.stderr, file=sys.stderr)

    def kill_at_random(self, over: threading.Event) -> None:
        """Kill any marked process, except cleanup watchdogs and the shells that mount a small disk."""
        while not over.wait(random.random() * 0.4):
            with suppress(psutil.Error, IndexError):
                victim = random.choice(marked_processes())
                argv = " ".join(victim.cmdline())
                if argv and cleanup.__name__ not in argv and "mount -t" not in argv:
                    victim.kill()
                    self.seen["kills"] += 1

    def lost_or_leaked(self) -> dict[str, int]:
        records = "".join(path.read_text() for path in self.harness.home.glob(".local/state/sandbox/runs/*"))
        recorded = set()
        for line in (records + self.tmpfs_logs).replace('{"v":1', '\n{"v":1').splitlines():
            with suppress(ValueError):
                recorded.add(json.loads(line).get("path"))
        lost = 0
        for _, number, run, *_ in (path.split("/") for path in self.allowed.paths):
            if int(number) in self.reviewed:  # It made its file before this request.
                try:
                    lost += (
                        f"+{number}" not in Changes(run).diff()
                        or (self.harness.work / number / "made").exists()
                    )
                except SandboxError:
                    lost += 1
        unrecorded = len(set(self.allowed.paths) - recorded)
        return {
            "unlisted requests": len(self.unlisted.paths),
            "unrecorded requests": unrecorded,
            "lost changes": lost,
        }


def marked_processes() -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if (
                process.rlimit(resource.RLIMIT_MSGQUEUE)[0] == _MARK
                and process.status() != psutil.STATUS_ZOMBIE
            ):
                found.append(process)
    return found


def _host_resources() -> dict[str, set[str]]:
    docker = "docker ps -aq --filter label=sandbox.run"
    points = {line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines()}
    return {
        "mounts": points - {"/run/docker/netns/default"},  # The engine makes this one once, for itself.
        "cgroups": {
            folder for folder, _, _ in os.walk("/sys/fs/cgroup") if "sandbox" in os.path.basename(folder)
        },
        "containers": set(subprocess.getoutput(docker).split()) if shutil.which("docker") else set(),
    }


def _leaked_descriptors(harness: Harness, port: int) -> int:
    counts = []
    for _ in range(harness.size(30, 3)):
        with Sandbox(Policy(network={"allow": [f"localhost:{port}"]}), harness.work) as box:
            box.run(["sh", "-c", f"curl -s localhost:{port}; sleep 9"], timeout=0.3)
        time.sleep(0.05)
        counts.append(psutil.Process().num_fds())
    return max(0, counts[-1] - counts[0])


def main() -> int:
    runs = int(sys.argv[1]) if sys.argv[1:] else 2000
    with (
        tempfile.TemporaryDirectory(prefix="sandbox-soak-", dir="/var/tmp") as scratch,
        closing(Harness(Path(scratch), quick=runs < 100)) as harness,
    ):
        before, soak, over = _host_resources(), Soak(harness), threading.Event()
        leaked = _leaked_descriptors(harness, soak.model.port)
        threading.Thread(target=soak.kill_at_random, args=(over,), daemon=True).start()
        with ThreadPoolExecutor(_CONCURRENCY) as pool:
            list(pool.map(soak.run, range(runs)))
        over.set()
        # Cleanup watchdogs may still be at work. An idle fork server is not a leak, so it is stopped.
        for _ in range(60):
            for process in marked_processes():
                with suppress(psutil.Error):
                    if (
                        "sandbox.cli.forkserver.server" in str(process.cmdline())
                        and process.parent() not in marked_processes()
                    ):
                        process.terminate()
            if not marked_processes():
                break
            time.sleep(0.5)
        counts = soak.lost_or_leaked() | {
            "leftover processes": len(marked_processes()),
            "leftover descriptors": leaked,
        }
        for name, now in _host_resources().items():
            counts[f"leftover {name}"] = len(now - before[name])
            sys.stderr.writelines(f"left: {each}\n" for each in now - before[name])
        counts |= {name: soak.seen[name] for name in ("hung", "tracebacks")}
        for process in marked_processes():
            print("left:", process.cmdline(), file=sys.stderr)
            process.kill()
    print(
        f"{soak.seen['runs']:,} runs, {soak.seen['kills']:,} kills, {len(soak.allowed.paths):,} allowed requests"
    )
    print("\n".join(f"{count} {name}" for name, count in counts.items()))
    if not soak.allowed.paths:
        print("no request got through, so these counts show nothing")
    return int(any(counts.values()) or not soak.allowed.paths)


if __name__ == "__main__":
    sys.exit(main())

"""The environment that every benchmark shares: a scratch home, a local nginx, the peers, and interleaved timing."""

import os
import shutil
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from sandbox.egress import ca

SANDBOX = str(Path(sys.executable).with_name("sandbox"))
PEERS = ("codex", "nono", "sandlock")
Argv = Sequence[object]
_CODEX_CONFIG = """check_for_update_on_startup = false
default_permissions = ":workspace"
analytics.enabled = false
feedback.enabled = false
[permissions.net]
extends = ":workspace"
network.enabled = true
network.domains."127.0.0.1" = "allow"
"""
_HEADERS = ("stdio", "stdlib", "string", "unistd", "errno", "math", "pthread", "sys/stat", "sys/socket")
_FUNCTION = """double f{0}_{1}(const char *text, int n) {{
    double sum = 0;
    for (int i = 0; i < n; i++) sum += strlen(text + i) > {1} ? sqrt(i * {1}.5) : atoi(text + i % 7);
    if (sum < 0) fprintf(stderr, "%s: %f\\n", strerror(errno), sum);
    return sum;
}}
"""
_MAKEFILE = """CFLAGS = -O2 -Iinclude -Ivendor
app: $(patsubst %.c,%.o,$(wildcard *.c))
\t$(CC) -o $@ $^ -lm
"""


class Harness:
    def __init__(self, root: Path, quick: bool, baseline: str | None = None, **peers: str | None) -> None:
        self.root, self.quick, self.cleanup = root, quick, ExitStack()
        self.home, self.work = root / "home", root / "home/project"
        self.work.mkdir(parents=True)
        self.codex, self.nono, self.sandlock = (peers.get(name) or shutil.which(name) for name in PEERS)
        self.baseline, self.site = baseline, root / "site"
        (self.home / ".codex").mkdir()
        (self.home / ".codex/config.toml").write_text(_CODEX_CONFIG)
        self.cleanup.callback(os.environ.update, dict(os.environ))
        kept = {name: value for name, value in os.environ.items() if name.startswith(("DOCKER_", "SANDBOX_"))}
        os.environ.clear()
        os.environ.update(kept, HOME=str(self.home), PATH="/usr/local/bin:/usr/bin:/bin", LANG="C.UTF-8")
        os.environ["NONO_NO_UPDATE_CHECK"] = "1"

    def close(self) -> None:
        self.cleanup.close()

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    def run(self, argv: Argv, cwd: Path | None = None, **env: str) -> str:
        words = list(map(str, argv))
        done = subprocess.run(
            words,
            cwd=cwd or self.work,
            env=os.environ | env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(f"{words} failed: {done.stderr[-2000:]}")
        return done.stdout

    def timed(self, argv: Argv, cwd: Path | None = None, **env: str) -> Callable[[], float]:
        return lambda: milliseconds(lambda: self.run(argv, cwd, **env))

    def medians(
        self, trials: Mapping[str, Callable[[], float]], rounds: int, pause: float = 0
    ) -> dict[str, float]:
        """Trials are interleaved, so that noise affects them all alike. The first round is dropped."""
        seen: dict[str, list[float]] = {name: [] for name in trials}
        for _ in range(1 + self.size(rounds, 1)):
            for name, trial in trials.items():
                time.sleep(pause)
                seen[name].append(trial())
        return {name: statistics.median(values[1:]) for name, values in seen.items()}

    def warm_up(self) -> None:
        from sandbox.cli.forkserver import control

        self.run([SANDBOX, "exec", "--", "true"])
        deadline = time.monotonic() + 30
        while not control.servers() and time.monotonic() < deadline:
            time.sleep(0.1)

    def codex_command(self, *argv: object, network: bool = False) -> Argv:
        profile = ["--enable", "network_proxy", "-P", "net"] if network else ["-P", ":workspace"]
        return [self.codex, "sandbox", *profile, "--", *argv]

    def sandboxes(self) -> dict[str, list[str]]:
        """Ours and each peer that is installed, with no network: the command line up to the command."""
        readable = [f"--fs-read={folder}" for folder in ("/usr", "/etc")]
        lines = {
            "ours": [SANDBOX, "exec", "--"],
            "Codex": self.codex_command(),
            "nono": [self.nono, "run", "--silent", "--allow-cwd", "--allow", ".", "--block-net", "--"],
            "sandlock": [self.sandlock, "run", *readable, "--fs-write=.", "--"],
            "bare bubblewrap": "bwrap --unshare-all --ro-bind / / --proc /proc --dev /dev".split(),
        }
        return {name: list(map(str, words)) for name, words in lines.items() if words[0]}

    def c_project(self, name: str, functions: int) -> Path:
        """20 files that each include nine system headers."""
        folder = self.home / name
        for part in ("include", "vendor"):
            (folder / part).mkdir(parents=True)
        includes = "".join(f"#include <{header}.h>\n" for header in _HEADERS)
        for number in range(self.size(20, 2)):
            body = "".join(_FUNCTION.format(number, index) for index in range(functions))
            (folder / f"{number}.c").write_text(includes + body)
        (folder / "main.c").write_text("int main(void) { return 0; }\n")
        (folder / "Makefile").write_text(_MAKEFILE)
        return folder

    def serve(self, argv: Argv, port: int) -> None:
        null = subprocess.DEVNULL
        process = subprocess.Popen(list(map(str, argv)), stdin=null, stdout=null)
        self.cleanup.callback(process.wait)
        self.cleanup.callback(process.terminate)
        while process.poll() is None:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    return
            time.sleep(0.05)
        raise RuntimeError(f"{argv[0]} did not start")

    @cached_property
    def origin(self) -> str:
        """The URL of an HTTP/1.1 server with /small and /large. `ca.pem` in the workspace is its CA."""
        signer, port, site = ca.create("bench"), free_port(), self.site
        site.mkdir()
        (self.work / "ca.pem").write_text(signer.certificate)
        (site / "tls.pem").write_text("".join(ca.issue(signer, "127.0.0.1")))
        (site / "small").write_bytes(bytes(100))
        (site / "large").write_bytes(bytes(self.size(256, 8) << 20))
        temporary = "".join(
            f"{kind}_temp_path {site};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        (
            site / "conf"
        ).write_text(f"""daemon off; master_process off; pid {site}/pid; worker_rlimit_nofile 4096;
            events {{ worker_connections 2000; }}
            http {{ access_log off; {temporary} keepalive_requests 1000000; server {{ root {site}; autoindex on;
                listen 127.0.0.1:{port} ssl; ssl_protocols TLSv1.3;
                ssl_certificate {site}/tls.pem; ssl_certificate_key {site}/tls.pem; }} }}""")
        self.serve(["/usr/sbin/nginx", "-e", "/dev/null", "-c", site / "conf"], port)
        return f"https://127.0.0.1:{port}"

    def online(self, tunnelled: bool, *more: object) -> Argv:
        """The `sandbox exec` command line up to the command, with the origin allowed."""
        way = ["--tunnel", "127.0.0.1"] if tunnelled else ["--upstream-ca", "ca.pem"]
        return [SANDBOX, "exec", "--allow", self.origin, *way, *more, "--"]

    def large_workspace(self) -> Path:
        """A workspace of 50,000 files: 25 in each of 2,000 folders, three levels deep."""
        for number in range(self.size(2000, 20)):
            folder = self.home / f"crowded/{number // 200}/{number // 20 % 10}/{number % 20}"
            folder.mkdir(parents=True)
            for name in range(25):
                (folder / f"{name}.py").write_text(f"x = {name}\n")
        return self.home / "crowded"


def milliseconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return (time.perf_counter() - began) * 1000


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])

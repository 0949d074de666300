"""A Ray cluster of containers from images/worker, on a network with no way out. They share no file."""

import json
import os
import secrets
import subprocess
import time
from functools import cache
from pathlib import Path

from support import images
from support.env import SECRET, ok

ROOT = Path(__file__).parents[2]
NESTING = [f"--security-opt={name}=unconfined" for name in ("seccomp", "systempaths", "apparmor")]
# Ray's defaults take up to a minute to give a node up.
_HEALTH_CHECKS = ["-eRAY_health_check_period_ms=1000", "-eRAY_health_check_timeout_ms=3000"]
_AUTH = ["-eRAY_AUTH_MODE=token", "-eRAY_AUTH_TOKEN=fake-token-of-the-cluster"]
_HOME = "/var/tmp/operator"
WORKSPACE = f"{_HOME}/project"
# It answers with the number of times that the path has been asked for.
_ORIGIN = """
import collections, http.server, json
seen = collections.Counter()
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        seen[self.path] += 1
        print(json.dumps([self.path[1:], self.client_address[0], self.headers["Authorization"]]), flush=True)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"%d" % seen[self.path])
http.server.HTTPServer(("", 8000), Handler).serve_forever()
"""


def docker(*args, timeout=120, **options):
    return subprocess.run(
        ["docker", *map(str, args)], capture_output=True, text=True, timeout=timeout, **options
    )


def eventually(condition, seconds=180):
    """Like `wait_for`, for a condition that is costly to check."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.5)
    return value


@cache
def image():
    base = f"--build-arg=BASE={images.BASES['SANDBOX_PROXY_BASE']}"
    flags = ["--quiet", "--network=host", base, "--tag=sandbox-test-worker"]
    return ok(docker("build", *flags, "-f", ROOT / "images/worker/Dockerfile", ROOT, timeout=900)).strip()


class Node:
    def __init__(self, cluster, name, flags, command):
        self.name, self.address, self._network = name, next(cluster.addresses), cluster.network
        place = [f"--network={cluster.network}", f"--ip={self.address}", "--dns=127.0.0.1", f"-h{name}"]
        command = [word.replace("OWN_ADDRESS", self.address) for word in command]
        self.id = ok(docker("create", *place, "--shm-size=256m", *flags, image(), *command)).strip()
        cluster.cleanup.callback(docker, "rm", "--force", self.id)
        self.start()

    def start(self):
        ok(docker("start", self.id))

    def kill(self):
        ok(docker("kill", self.id))

    def cut_off(self):
        ok(docker("network", "disconnect", self._network, self.id))

    def reconnect(self):
        ok(docker("network", "connect", f"--ip={self.address}", self._network, self.id))

    def sh(self, script, **options):
        return docker("exec", "-i", self.id, "sh", "-ec", script, **{"input": ""} | options)

    def runs(self, marker):
        """Whether a process has this in its command line. The container must be up."""
        return marker in ok(docker("top", self.id))

    def has_joined(self):
        started, running = ok(docker("inspect", "-f{{.State.StartedAt}} {{.State.Running}}", self.id)).split()
        logs = docker("logs", f"--since={started}", self.id)
        assert running == "true", logs.stderr
        return "Ray runtime started" in logs.stdout


class Cluster:
    """A head, an origin, and a node for the operator, who has another user id and home than the workers."""

    def __init__(self, cleanup):
        image()
        self.cleanup, self.workers, prefix = cleanup, [], f"10.213.{secrets.randbelow(256)}"
        self.addresses = (f"{prefix}.{number}" for number in range(2, 255))
        # The host gets no address on it either.
        flags = ["--internal", f"--subnet={prefix}.0/24", "-ocom.docker.network.bridge.inhibit_ipv4=true"]
        self.network = ok(docker("network", "create", *flags, f"sandbox-test-{os.urandom(4).hex()}")).strip()
        cleanup.callback(docker, "network", "rm", self.network)
        self.head = self._node("head", _HEALTH_CHECKS, "--head", "--include-dashboard=false", "--num-cpus=0")
        self.address = f"{self.head.address}:6379"
        self._origin = Node(self, "origin", [], ["python3", "-c", _ORIGIN])
        self.origin = f"{self._origin.address}:8000"
        self.driver = self._node(
            "driver", ["--user=1234", f"-eHOME={_HOME}"], f"--address={self.address}", "--num-cpus=0"
        )
        ok(self.driver.sh(f"mkdir -p {WORKSPACE}"))

    def add_workers(self, *names, flags=NESTING):
        flags = [*flags, f"-eTOKEN={SECRET}"]
        added = [self._node(name, flags, f"--address={self.address}", "--num-cpus=1") for name in names]
        self.workers += added
        return added

    def requests(self):
        """The path, the client's address and the Authorization header of each that the origin has had."""
        return [json.loads(line) for line in ok(docker("logs", self._origin.id)).splitlines()]

    def worker_of(self, path, attempt=1):
        """Wait for that request to the origin, and return its sender."""
        senders = eventually(lambda: [by for each, by, _ in self.requests() if each == path][attempt - 1 :])
        return next(node for node in self.workers if node.address == senders[0])

    def sh(self, script, **options):
        """As the operator, in the workspace."""
        return self.driver.sh(f"cd {WORKSPACE}; {script}", **options)

    def start(self, script):
        argv = [
            "docker",
            "exec",
            "-w",
            WORKSPACE,
            self.driver.id,
            "sh",
            "-c",
            f"echo $$ > ~/pid; exec {script}",
        ]
        process = subprocess.Popen(argv, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        self.cleanup.enter_context(process)
        # After a failure, its output is still unread.
        self.cleanup.callback(lambda: process.stdout.closed or print(*process.communicate()))
        self.cleanup.callback(process.kill)
        return process

    def signal(self, name):
        """Send it to what `start` started last."""
        ok(self.sh(f"kill -{name} $(cat ~/pid)"))

    def _node(self, name, flags, *ray_flags):
        start = [
            "ray",
            "start",
            "--block",
            "--node-ip-address=OWN_ADDRESS",
            "--object-store-memory=100000000",
        ]
        start.append("--include-log-monitor=false")
        node = Node(self, name, ["-ePYTHONUNBUFFERED=1", *_AUTH, *flags], [*start, *ray_flags])
        eventually(node.has_joined)  # One at a time, since Ray gives up on a start that is slow.
        return node

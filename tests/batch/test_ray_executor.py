import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
from support.env import COMMAND, SECRET, ok, put
from support.origins import Origin

from sandbox.batch import ray_executor
from sandbox.batch.tasks import Task
from sandbox.policy.models import Policy
from sandbox.util.errors import PolicyError


def test_each_task_has_one_result_although_a_node_dies_and_all_comes_back(env):
    env.repo()
    lines = (
        {"id": n, "command": ["sh", "-c", f"sleep 0.5; pwd; echo {n} >> a.txt; git commit -qam {n}"]}
        for n in range(8)
    )
    file = put(env.root / "tasks.jsonl", "".join(json.dumps(line) + "\n" for line in lines))
    isolated = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    driver = [sys.executable, "-m", "support.ray_cluster", COMMAND, file]
    environ = env.environ | {
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_TMPDIR": str(env.root),
        "TMPDIR": str(env.root),
    }
    done = subprocess.run([*isolated, *driver], env=environ, capture_output=True, text=True, timeout=170)
    results = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    assert sorted(str(result["id"]) for result in results) == [*"01234567", "probe"], done.stderr[-3000:]
    found = {result["id"]: result for result in results}
    assert [found[n]["exit_code"] for n in range(8)] == [0] * 8, found
    assert "sandbox-task-" in found[7]["stdout"] and str(env.work) not in found[7]["stdout"]
    assert "denied by the rule" in found["probe"]["blocked"][0]["reason"]
    ok(env.cli("verify"))
    assert "127.0.0.1" in ok(env.cli("logs", found["probe"]["run"]))
    assert "+7" in ok(env.cli("diff", found[7]["run"]))
    ok(env.cli("apply", found[7]["run"]))
    assert env.host("git log -1 --format=%s; git status -s") == "7\n"


class FakeRay:
    """Runs each task at once in this process, and opens no socket. It is much quicker than a cluster."""

    exceptions = SimpleNamespace(RayError=RuntimeError)

    def __init__(self):
        self.uploads, self.results = [], []
        self.node_port = self.gcs_port = 1

    def init(self, *_, **__):
        pass

    shutdown = init

    def put(self, value):
        self.uploads.append(value)
        return value

    def remote(self, **_):
        return lambda function: SimpleNamespace(remote=lambda *args: self._call(function, args))

    def _call(self, function, args):
        with mock.patch.dict(os.environ):
            self.results.append(function(*args))
        return len(self.results) - 1

    def wait(self, futures):
        return futures[:1], futures[1:]

    def get(self, future):
        return self.results[future]

    def nodes(self):
        return [{"NodeManagerPort": self.node_port}]

    def get_runtime_context(self):
        return SimpleNamespace(gcs_address=f"127.0.0.1:{self.gcs_port}")


@pytest.fixture
def fake_ray(env, monkeypatch):
    monkeypatch.setattr(ray_executor, "ray", fake := FakeRay())
    monkeypatch.setattr(tempfile, "tempdir", str(env.root))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    return fake


def run_on_ray(env, task, network=(), **filesystem):
    policy = Policy(filesystem={"review": True} | filesystem, network=dict(network))
    [(_, result)] = ray_executor.run(iter([Task(id=1, **task)]), policy, env.work, 1, "unused")
    return result


def test_a_node_gets_nothing_that_the_batch_or_the_line_hides_and_keeps_nothing(env, fake_ray):
    for name in ("by_batch", "by_line"):
        put(env.work / name, SECRET)
    put(env.work / "plain", "to be sent")
    task = {"command": ["cat", "plain"], "filesystem": {"hide": ["by_line"]}}
    assert run_on_ray(env, task, hide=["by_batch"])["stdout"] == "to be sent"
    [archive] = fake_ray.uploads
    assert SECRET.encode() not in archive and not list(env.root.glob("sandbox-task-*"))


def test_grants_of_this_machines_files_are_refused_on_a_cluster(env, fake_ray):
    for grant in ({"review": False}, {"write": ["out"]}, {"sockets": ["a.sock"]}, {"keep_home": True}):
        with pytest.raises(PolicyError, match="a node has none of your files"):
            run_on_ray(env, {"command": ["true"]}, **grant)


def test_a_task_cannot_reach_a_port_of_ray_although_a_rule_allows_it(env, fake_ray):
    ray_port, other = Origin(env, tls=False), Origin(env, tls=False)
    fake_ray.node_port = ray_port.port
    network = other.network | {"allow": [f"{server.name}:{server.port}" for server in (ray_port, other)]}
    result = run_on_ray(env, {"command": ["curl", "-s", ray_port.url, other.url]}, network)
    assert (ray_port.connections, other.paths) == (0, ["/"]), result


def test_rays_ports_are_its_defaults_its_nodes_and_those_its_processes_listen_on(env, fake_ray, monkeypatch):
    fake_ray.node_port, fake_ray.gcs_port = 2, 3
    port = env.cleanup.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    process = psutil.Process()
    monkeypatch.setattr(psutil, "process_iter", lambda _: [process])
    for name, is_ray in {"python": False, "raylet": True, "ray::IDLE": True, "gcs_server": True}.items():
        process.info = {"name": name}
        ports = ray_executor._ray_ports()
        assert {2, 3, 6379, 8265, 10001, 19999, 52365} <= ports and (port in ports) == is_ray

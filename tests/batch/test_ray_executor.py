import json
import os
import shutil
import socket
import tempfile
import threading
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
from ray import exceptions
from support import oci
from support.collectors import Otlp, backlog_of
from support.env import SECRET, alive, ok, put, wait_for
from support.origins import Origin
from support.records import cli, policy_options
from support.scripted import ScriptedModel, call

from sandbox.batch import ray_executor, ray_node
from sandbox.batch.planner import Planner
from sandbox.batch.progress import Progress
from sandbox.batch.tasks import Task
from sandbox.policy.files import Layer
from sandbox.policy.layers import combine, user_file
from sandbox.policy.models import Policy
from sandbox.policy.taint import Taint
from sandbox.util.errors import PolicyError, SandboxError, UnavailableError


class FakeRay:
    """Runs each attempt at once in this process, and opens no socket. It is much quicker than a cluster."""

    exceptions = exceptions

    def __init__(self):
        self.uploads, self.results = [], []
        self.node_port = self.gcs_port = 1
        self.alive, self.node = ["a"], None
        self.faults = []  # Each takes the place of one attempt's report.

    def init(self, *_, **__):
        pass

    shutdown = cancel = init

    def put(self, value):
        self.uploads.append(value)
        return value

    def remote(self, **_):
        return lambda function: SimpleNamespace(
            options=lambda label_selector: SimpleNamespace(
                remote=partial(self._call, function, label_selector)
            )
        )

    def _call(self, function, selector, *args):
        avoided = selector["ray.io/node-id"][4:-1].split(",") if selector else ()
        self.node = next((node for node in self.alive if node not in avoided), None)
        with mock.patch.dict(os.environ):
            self.results.append(self.faults.pop(0) if self.faults else self.node and function(*args))
        return len(self.results) - 1

    def wait(self, futures, num_returns=1, timeout=None):
        return [future for future in futures if self.results[future]][:num_returns], []

    def get(self, future):
        if isinstance(result := self.results[future], BaseException):
            raise result
        return result

    def nodes(self):
        common = {"Alive": True, "Resources": {"CPU": 1}, "NodeManagerPort": self.node_port}
        return [{"NodeID": node, **common} for node in self.alive]

    def get_runtime_context(self):
        return SimpleNamespace(gcs_address=f"127.0.0.1:{self.gcs_port}", get_node_id=lambda: self.node)


@pytest.fixture
def fake_ray(env, monkeypatch):
    monkeypatch.setattr(ray_executor, "ray", fake := FakeRay())
    monkeypatch.setattr(ray_node, "ray", fake)
    monkeypatch.setattr(ray_executor, "atexit", mock.Mock())  # It would end pytest.
    monkeypatch.setattr(tempfile, "tempdir", str(env.root))
    for name, value in ray_executor._RAY_SETTINGS.items():  # So that they are undone.
        monkeypatch.setenv(name, value)
    return fake


def run_tasks(planner, *tasks):
    lines = (task.model_dump_json(exclude_defaults=True) + "\n" for task in tasks)
    file = put(planner.root.parent / "tasks.jsonl", "".join(lines))
    with closing(Progress(file, planner.root, planner.policy, restart=False)) as progress:
        return [result for _, result in ray_executor.run(progress, planner, 1, "unused")]


def batch(env, script="true", *flags):
    """The command, in this process. Returns its status, and its one result if there is any."""
    file = put(env.root / "tasks.jsonl", json.dumps({"id": 1, "command": ["sh", "-c", script]}))
    done = cli("batch", file, "--ray", "unused", *flags)
    return done, json.loads(done.stdout or "null")


def run_on_ray(env, task, network=(), **filesystem):
    policy = Policy(filesystem={"review": True} | filesystem, network=dict(network))
    planner = Planner(policy_options(env.work, policy, []))
    [result] = run_tasks(planner, Task(id=1, **task))
    return result


def test_a_node_gets_nothing_that_the_batch_or_the_line_hides_and_keeps_nothing(env, fake_ray):
    for name in ("by_batch", "by_line"):
        put(env.work / name, SECRET)
    put(env.work / "plain", "to be sent")
    task = {"command": ["cat", "plain"], "filesystem": {"hide": ["by_line"]}}
    assert run_on_ray(env, task, hide=["by_batch"])["stdout"] == "to be sent"
    [archive] = fake_ray.uploads
    assert SECRET.encode() not in archive and not list(env.root.glob("sandbox-task-*"))


def test_a_collector_gets_one_copy_of_a_nodes_record_and_that_verifies(env, fake_ray):
    collector = Otlp(env)
    policy = Policy(filesystem={"review": True}, audit={"forward": [collector.url]})
    planner = Planner(policy_options(env.work, policy, []))
    [result] = run_tasks(planner, Task(id=1, command=["sleep", "0.5"]))
    wait_for(lambda: not backlog_of(collector.url).runs())
    copy = "".join(f"{body}\n" for body in dict.fromkeys(collector.bodies))
    assert copy == (env.state / f"runs/{result['run']}.jsonl").read_text()
    ok(env.cli("verify", put(env.root / "copy.jsonl", copy)))


def test_a_node_finds_no_grants_for_itself(env, fake_ray):
    for tables in ({"servers": {"x": {"url": "http://localhost:8265"}}}, {"network": {"remotes": True}}):
        planner = Planner(policy_options(env.work, Policy(filesystem={"review": True}, **tables), []))
        with pytest.raises(PolicyError, match="none of your settings"):
            run_tasks(planner, Task(id=1, command=["true"]))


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
        ports = ray_node._ray_ports()
        assert {2, 3, 6379, 8265, 10001, 19999, 52365} <= ports and (port in ports) == is_ray


def test_the_agents_denials_hold_for_the_upload_and_on_the_node(env, fake_ray, monkeypatch):
    for name in ("by_root", "by_own"):
        put(env.work / "sub" / name, SECRET)
    rules = {"deny": ["Read(./sub/by_root)", f"Edit(/{env.work}/sub/new)"]}
    put(env.work / ".claude/settings.json", json.dumps({"permissions": rules}))
    put(env.work / "sub/.claude/settings.json", '{"permissions": {"deny": ["Read(./by_own)"]}}')
    model = ScriptedModel(env, [call("Write", file_path=name, content="") for name in ("new", "other")])
    monkeypatch.setenv("OPENAI_BASE_URL", model.url)
    assert run_on_ray(env, {"task": "t", "workspace": "sub"})["exit_code"] == 0
    assert SECRET.encode() not in fake_ray.uploads[0]
    assert "denied by" in model.outputs[0] and model.outputs[1] == "created other"


def test_a_ca_file_that_a_sandbox_replaced_is_not_sent(env, fake_ray):
    origin = Origin(env)
    shutil.copy(origin.network["upstream_ca"], env.work / "ca.pem")
    ok(env.sh("ln -s ~/.ssh/id_ed25519 planted.pem"))
    assert run_on_ray(env, {"command": ["true"]}, {"upstream_ca": "ca.pem"})["exit_code"] == 0
    assert "sandbox trust" in run_on_ray(env, {"command": ["true"]}, {"upstream_ca": "planted.pem"})["error"]
    assert len(fake_ray.results) == 1


def test_ray_starts_with_no_folder_that_a_sandbox_could_write(env, fake_ray, monkeypatch):
    seen = []
    monkeypatch.setenv("PATH", f"{env.work}/bin:.:/usr/bin")
    monkeypatch.setenv("PYTHONPATH", str(env.work))
    fake_ray.init = lambda *_, **__: seen.extend(
        [Path.cwd(), os.environ["PATH"], os.environ.get("PYTHONPATH")]
    )
    run_on_ray(env, {"command": ["true"]})
    assert seen == [env.state / "batches", "/usr/bin", None]


def test_a_task_on_a_node_has_the_nodes_list_of_tainted_folders(env, fake_ray, monkeypatch):
    ok(env.sh("true"))
    seen, run_task = [], ray_node.run_task

    def spy(planned, cancellation):
        seen.extend(Taint().covers(str(folder)) for folder in (env.work, env.home))
        return run_task(planned, cancellation)

    monkeypatch.setattr(ray_node, "run_task", spy)
    assert run_on_ray(env, {"command": ["true"]})["exit_code"] == 0 and seen == [True, False]


def test_a_host_hook_is_refused_on_a_cluster(env, fake_ray):
    tables = {"filesystem": {"review": True}, "hooks": {"Stop": [{"command": "true", "host": True}]}}
    layers = [Layer.of(str(user_file()), tables)]
    planner = Planner(policy_options(env.work, combine(layers), layers))
    tasks = [Task(id=1, task="t"), Task(id=2, command=["true"])]
    refused, allowed = run_tasks(planner, *tasks)
    assert "cannot run on a node" in refused["error"] and allowed["exit_code"] == 0


@pytest.mark.parametrize(
    "network", [{"addons": ["a.py"]}, {"capture": "{run}.har"}], ids=["addon", "capture"]
)
def test_an_addon_or_a_capture_is_refused_on_a_cluster(env, fake_ray, network):
    layers = [Layer.of(str(user_file()), {"network": network, "filesystem": {"review": True}})]
    planner = Planner(policy_options(env.work, combine(layers), layers))
    [refused] = run_tasks(planner, Task(id=1, command=["true"]))
    assert "cannot be used on a node" in refused["error"]


def test_observing_is_refused_on_a_cluster(env, fake_ray):
    layers = [Layer.of(str(user_file()), {"network": {"observe": True}, "filesystem": {"review": True}})]
    planner = Planner(policy_options(env.work, combine(layers), layers))
    with pytest.raises(PolicyError, match="--no-observe"):
        run_tasks(planner, Task(id=1, command=["true"]))


def test_the_denials_of_a_file_above_hold_on_a_node(env, fake_ray):
    put(env.work / "kept", "")
    task = {"command": ("sh", "-c", "echo > kept || echo refused; echo > other && echo allowed")}
    assert run_on_ray(env, task, protect=[f"{env.home}/./project/k*"])["stdout"] == "refused\nallowed\n"


def test_a_denial_that_starts_above_the_workspace_holds_on_a_node(env, fake_ray):
    put(env.work / "a.lock", "")
    task = {"command": ("sh", "-c", "echo > a.lock || echo refused; echo > other && echo allowed")}
    assert run_on_ray(env, task, protect=["~/**/*.lock"])["stdout"] == "refused\nallowed\n"


def test_what_ray_prints_stays_out_of_the_results(env, fake_ray):
    fake_ray.init = lambda *_, **__: print("a node has died")
    done, result = batch(env)
    assert result["exit_code"] == 0 and "a node has died" in done.stderr


def test_a_variable_that_a_node_will_not_get_is_named(env, fake_ray):
    assert (
        "node's value of SERVICE_TOKEN," in batch(env, "true", "-e", "SERVICE_TOKEN", "-e", "A=b")[0].stderr
    )


def test_a_lost_attempt_gets_a_record_and_the_task_a_bounded_number_of_others(env, fake_ray):
    fake_ray.faults = [exceptions.WorkerCrashedError()] * 7
    done, result = batch(env)
    assert done.returncode == 125 and "6 attempts were lost" in result["error"]
    done, result = batch(env)
    assert done.returncode == 0 and len(result["lost"]) == 7 and batch(env)[1] == result
    start, end = env.events(result["lost"][-1])
    assert start["labels"] == {"task": "1"} and "was lost" in end["error"]
    ok(cli("verify", "--complete"))
    assert "lost" not in batch(env, "true", "--again")[1]


def test_an_attempt_that_was_out_when_the_batch_died_gets_a_record_when_it_resumes(env, fake_ray):
    fake_ray.faults = [SystemExit()]
    with pytest.raises(SystemExit):
        batch(env)
    [lost] = batch(env)[1]["lost"]
    assert "the batch was killed" in env.events(lost)[-1]["error"]


def test_a_result_that_comes_while_the_batch_stops_is_kept(env, fake_ray):
    fake_ray.wait = mock.Mock(side_effect=[KeyboardInterrupt, ([0], [])])
    assert batch(env)[0].returncode == 130
    assert batch(env)[0].returncode == 0 and len(fake_ray.results) == 1


def test_the_record_of_a_sandbox_that_failed_comes_back(env, fake_ray, monkeypatch):
    monkeypatch.setattr(
        "sandbox.batch.worker.InternalSandbox.blocked", mock.Mock(side_effect=SandboxError("broken"))
    )
    assert batch(env)[1]["error"].startswith("broken (on the node ")
    assert env.events()[-1]["node_key"]


def test_a_node_of_another_release_runs_nothing(env, fake_ray, monkeypatch):
    monkeypatch.setattr(ray_node, "VERSION", "0.0.1")
    assert "release 0.0.1" in batch(env)[1]["error"] and not list(env.state.glob("runs/*"))


def test_a_task_goes_to_another_node_if_no_sandbox_can_start(env, fake_ray, monkeypatch):
    fake_ray.alive, run_task = ["a", "b"], ray_node.run_task

    def only_on_b(*args):
        if fake_ray.node == "a":
            raise UnavailableError("no namespaces")
        return run_task(*args)

    monkeypatch.setattr(ray_node, "run_task", only_on_b)
    done, result = batch(env)
    assert done.returncode == 0 and "no namespaces" in done.stderr and "lost" not in result


def test_a_node_that_is_cut_off_ends_its_sandbox_and_keeps_the_record(env, fake_ray, monkeypatch):
    monkeypatch.setattr(ray_node, "CHECK_SECONDS", 0.1)
    live_nodes = ray_node.live_nodes
    monkeypatch.setattr(ray_node, "live_nodes", lambda: None if alive("9.8765") else live_nodes())
    monkeypatch.setattr(ray_executor, "_MAX_RETRIES", 0)
    done, result = batch(env, "touch half; sleep 9.8765")
    assert done.returncode == 125 and not list(env.state.glob("held/*"))
    [lost] = result["lost"]
    assert "lost touch" in env.events(lost)[-1]["error"] and (env.state / f"lost/{lost}.jsonl").exists()


def test_a_batch_does_not_wait_for_ever_for_a_node_or_for_the_head(env, fake_ray, monkeypatch):
    fake_ray.alive = []
    monkeypatch.setattr(ray_executor, "_FIRST_NODE_SECONDS", 0)
    assert "has no node that can run tasks" in batch(env)[0].stderr
    env.cleanup.callback((never := threading.Event()).set)
    fake_ray.nodes = never.wait
    monkeypatch.setattr(ray_node, "HEAD_TIMEOUT_SECONDS", 0.1)
    done, _ = batch(env)
    assert done.returncode == 125 and "does not answer" in done.stderr


def test_a_node_removes_what_a_killed_attempt_left_and_nothing_else(env, fake_ray):
    with ray_node._scratch_folder() as live:
        put(env.state / "attempts/sandbox-task-killed", "")
        put(env.root / "sandbox-task-killed/state/sandbox/runs/a.jsonl", "its record")
        put(env.root / "sandbox-task-planted/state/sandbox/runs/b.jsonl", "")
        ok(batch(env)[0])
        assert set(env.root.glob("sandbox-task-*")) == {live, env.root / "sandbox-task-planted"}
    assert [log.read_text() for log in env.state.glob("lost/*")] == ["its record"]
    assert not list(env.state.glob("attempts/*"))


def test_a_node_takes_nothing_from_another_users_folder(env, fake_ray, monkeypatch):
    put(env.state / "attempts/sandbox-task-killed", "")
    planted = put(env.root / "sandbox-task-killed/state/sandbox/runs/a.jsonl", "")
    monkeypatch.setattr(os, "getuid", lambda: planted.stat().st_uid + 1)
    with ray_node._scratch_folder():
        assert planted.exists() and not (env.state / "lost").exists()


def test_a_node_unpacks_a_lines_image_into_its_own_cache(env, fake_ray):
    image = oci.Image(oci.programs("sh", "cat"), oci.accounts())
    line = {"id": 1, "command": ["sh", "-c", "echo as root > /etc/x; cat /etc/x > held; pwd"]}
    file = put(env.root / "tasks.jsonl", json.dumps(line | {"image": image.oci_archive(env.root / "a.tar")}))
    flags = ["--backend", "bubblewrap", "--writable-root", "--workspace-at", "/app", "--allow-image"]
    result = json.loads(ok(cli("batch", file, "--ray", "unused", *flags, f"{env.root}/*.tar")))
    assert result["stdout"] == "/app\n" and "+as root" in ok(env.cli("diff", result["run"]))
    assert oci.cached(env) == {image.digest} and not list(env.root.glob("sandbox-task-*"))

"""Run a batch on a Ray cluster. Ray schedules each attempt, and this module decides whether a task gets another.

Ray's own retries are off, since they leave no trace of the attempt that was lost.
"""

import atexit
import logging
import os
import pickle
import textwrap
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import chdir
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import ray

from sandbox.audit import forwarder_process
from sandbox.batch import ray_node, transfer
from sandbox.batch.planner import Planner
from sandbox.batch.progress import Progress, TaskResult
from sandbox.batch.tasks import Task
from sandbox.batch.worker import error_result, record_loss
from sandbox.filesystem.environment import requested_variables
from sandbox.policy import anchors
from sandbox.policy.audit_table import Collector
from sandbox.policy.config_files import ConfigFile
from sandbox.policy.models import Policy
from sandbox.policy.system_policy import SystemPolicy
from sandbox.policy.taint import Taint
from sandbox.util import paths
from sandbox.util.errors import FAILED, PolicyError, SandboxError
from sandbox.util.text import say
from sandbox.util.version import VERSION

_MAX_CA_BYTES = 8 << 20
_MAX_RETRIES = 5
_STOP_SECONDS = 20
# How long to wait for a node: at the start, when an autoscaler may have to make one, and after the last has gone.
_FIRST_NODE_SECONDS, _NEXT_NODE_SECONDS = 600, 60
_RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Only a failed ping ends the wait for a task on a node that is cut off, by default after seven minutes. Ray's
    # servers hang up on more than one ping a minute. The timeout gives that node time to end its sandboxes first.
    "RAY_grpc_client_keepalive_time_ms": "65000",
    "RAY_grpc_client_keepalive_timeout_ms": "40000",
}
_TO_RESUME = "to go on, run the same command again"


def run(
    progress: Progress,
    planner: Planner,
    concurrency: int,
    address: str,
    on_joined: Callable[[], object] = bool,
) -> Generator[tuple[Task, TaskResult]]:
    """Yield each unfinished task with its result, after storing its audit log and held changes here.

    Closing this, or Ctrl-C, ends the running tasks. Joining replaces the handler of SIGTERM, hence `on_joined`.
    """
    files = planner.policy.filesystem
    if not files.review or files.write or files.sockets or files.keep_home:
        raise PolicyError(
            "a node has none of your files: leave out --in-place, --write, --socket and --keep-home"
        )
    policy = planner.policy
    if policy.network.registries or policy.network.remotes or policy.programs or policy.servers:
        raise PolicyError(
            "a node has none of your settings, so a profile cannot find grants there: use --allow"
        )
    if policy.network.observe:
        raise PolicyError("observing could open Ray's own ports: add --no-observe")
    if not progress.left:
        return
    if kept := sorted(requested_variables(policy.env, os.environ).keys() - policy.env.set.keys()):
        say(f"a task gets its node's value of {', '.join(kept)}, if any; to send yours: -e NAME=VALUE")
    _join(address, Taint([str(planner.root)]))
    on_joined()
    cluster = _Cluster(progress, planner, address)
    try:
        for task in progress.unfinished():
            # A short queue, since every attempt in it counts as lost if the batch dies. Some must wait, or an
            # autoscaler would add no node.
            while len(cluster.running) >= min(concurrency, 2 * sum(cluster.cpus.values()) + 1):
                yield from cluster.wait()
            try:
                job = cluster.prepare(task)
            except (SandboxError, OSError) as error:
                yield task, error_result(task, error)
            else:
                cluster.send(job)
        while cluster.running:
            yield from cluster.wait()
    finally:
        cluster.leave()


@dataclass
class _ClusterTask:
    task: Task
    folder: Path
    collectors: tuple[Collector, ...]
    arguments: tuple[str, bytes, Any]
    losses: int = 0
    unfit_nodes: set[str] = field(default_factory=set)


class _Cluster:
    """A task has at most one attempt in `running`, and no other is ever read, so a late one cannot count."""

    def __init__(self, progress: Progress, planner: Planner, address: str) -> None:
        self.running: dict[Any, _ClusterTask] = {}  # By Ray's future.
        self.cpus: dict[str, float] = {}  # By node, for those that have any.
        self._progress, self._planner, self._address = progress, planner, address
        self._remote = ray.remote(max_retries=0, scheduling_strategy="SPREAD")(ray_node.attempt)
        self._upload, self._say_once = lru_cache(maxsize=32)(_upload_workspace), cache(say)
        self._has_head, self._next_check = True, 0.0
        self._give_up_at = time.monotonic() + _FIRST_NODE_SECONDS

    def prepare(self, task: Task) -> _ClusterTask:
        planned = self._planner.plan(task)
        folder, policy = planned.folder, planned.policy
        if task.task and any(hook.host for _, hooks in policy.hooks for hook in hooks):
            raise PolicyError("a hook with `host = true` cannot run on a node; leave out --ray, or the hook")
        # This machine's system policy binds what is sent from it.
        bounded = SystemPolicy.load().apply(policy, folder)
        if bounded.network.capture or bounded.network.addons:
            raise PolicyError("a capture or an addon cannot be used on a node; leave out --ray")
        archive, ca = self._upload(folder, bounded.filesystem.hide), policy.network.upstream_ca
        ca_pem = ConfigFile.read(folder / os.path.expanduser(ca), _MAX_CA_BYTES).accepted() if ca else None
        portable = Policy(**anchors.rewrite_denials(policy.model_dump(exclude_unset=True), _also_anchored))
        resealed_for = frozenset(forwarder_process.by_id(bounded.audit.forward))
        assignment = ray_node.Assignment(replace(planned, policy=portable), ca_pem, resealed_for)
        return _ClusterTask(task, folder, bounded.audit.forward, (VERSION, pickle.dumps(assignment), archive))

    def send(self, job: _ClusterTask) -> None:
        selector = {"ray.io/node-id": f"!in({','.join(job.unfit_nodes)})"} if job.unfit_nodes else None
        self._progress.begin_attempt(job.task)
        self.running[self._remote.options(label_selector=selector).remote(*job.arguments)] = job

    def wait(self) -> Iterator[tuple[Task, TaskResult]]:
        """Yield a result if one comes soon. Raises SandboxError if none can, where Ray would wait for ever."""
        if time.monotonic() >= self._next_check:
            self._check_nodes()
        for future in ray.wait(list(self.running), timeout=0.2)[0]:
            job = self.running.pop(future)
            outcome, may_retry = self._receive(future, job)
            if may_retry:
                self.send(job)
            else:
                yield job.task, outcome

    def leave(self) -> None:
        """End the attempts, and account for each."""
        try:
            if self.running and self._has_head:
                for future in self.running:
                    ray.cancel(future)
                futures = list(self.running)
                for future in ray.wait(futures, num_returns=len(futures), timeout=_STOP_SECONDS)[0]:
                    job = self.running.pop(future)
                    if not (outcome := self._receive(future, job)[0])["error"]:
                        self._progress.finish(job.task, outcome)
            for job in self.running.values():
                record_loss(job.task, self._planner, self._progress, "the batch ended without its report")
        finally:
            if self._has_head:
                ray.shutdown()
            else:
                # Ray's own clean-up would wait for the head, and without that its threads crash Python's.
                atexit.register(os._exit, FAILED)

    def _check_nodes(self) -> None:
        if (nodes := ray_node.live_nodes()) is None:
            self._has_head = False
            raise SandboxError(
                f"the head of the Ray cluster at {self._address} does not answer\n{_TO_RESUME}"
            )
        self.cpus, now = {node: cpus for node, cpus in nodes.items() if cpus >= 1}, time.monotonic()
        self._next_check = now + ray_node.CHECK_SECONDS
        if any(self.cpus.keys() - job.unfit_nodes for job in self.running.values()):
            self._give_up_at = now + ray_node.CHECK_SECONDS + _NEXT_NODE_SECONDS
        elif now < self._give_up_at:
            self._say_once("waiting for a node that can run tasks")
        else:
            raise SandboxError(
                f"the Ray cluster at {self._address} has no node that can run tasks\n{_TO_RESUME}"
            )

    def _receive(self, future: Any, job: _ClusterTask) -> tuple[TaskResult, bool]:
        """Store what came of an attempt. Returns its result, and whether another attempt might do better."""
        task = job.task
        try:
            report: ray_node.Report = ray.get(future)
            for run, artifacts in report.records:
                transfer.store_artifacts(run, artifacts, job.folder, job.collectors)
        except ray.exceptions.TaskCancelledError as error:  # It was still in the queue.
            self._progress.end_attempt(task)
            return error_result(task, error), False
        except (ray.exceptions.RayTaskError, SandboxError, OSError) as error:
            record_loss(task, self._planner, self._progress, str(error))
            return error_result(task, error), False
        except ray.exceptions.RayError as error:
            record_loss(task, self._planner, self._progress, reason := textwrap.shorten(str(error), 180))
            return self._after_loss(job, reason)
        if report.unfit:
            self._progress.end_attempt(task)
            self._say_once(reason := f"no sandbox can start on the node {report.machine}: {report.unfit}")
            job.unfit_nodes.add(report.node)
            others = (node for node, cpus in (ray_node.live_nodes() or {}).items() if cpus >= 1)
            return error_result(task, SandboxError(reason)), not job.unfit_nodes.issuperset(others)
        if not (outcome := report.outcome):
            reason = f"the node {report.machine} lost touch with the cluster"
            if report.node not in (ray_node.live_nodes() or [report.node]):
                job.unfit_nodes.add(report.node)  # Ray would reuse its worker, although that is about to end.
            own_run = report.records[-1][0] if report.records else None
            record_loss(task, self._planner, self._progress, reason, own_run)
            return self._after_loss(job, reason)
        if outcome["error"]:  # Otherwise, saving the result ends the attempt.
            self._progress.end_attempt(task)
            outcome["error"] += f" (on the node {report.machine})"
        return outcome, False

    def _after_loss(self, job: _ClusterTask, reason: str) -> tuple[TaskResult, bool]:
        job.losses += 1
        error = SandboxError(f"{job.losses} attempts were lost; the last: {reason}")
        return error_result(job.task, error), job.losses <= _MAX_RETRIES


def _upload_workspace(folder: Path, hide: tuple[str, ...]) -> Any:
    return ray.put(transfer.pack_workspace(folder, Policy(filesystem={"hide": hide})))


def _also_anchored(pattern: str) -> list[str]:
    """A denial such as ~/**/*.lock must hold in the node's copy of the workspace, which is under no home."""
    if anchors.split(pattern)[0] or not os.path.isabs(expanded := os.path.expanduser(pattern)):
        return [pattern]
    return [pattern, anchors.anchored("/", os.path.realpath(expanded)[1:] or ".")]


def _join(address: str, taint: Taint) -> None:
    """Ray has its workers import from our working folder. It also starts programs here, such as a local cluster."""
    for name, value in _RAY_SETTINGS.items():
        os.environ.setdefault(name, value)
    for name in ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH"):
        entries = filter(os.path.isabs, os.environ.pop(name, "").split(":"))
        if clean := ":".join(entry for entry in entries if not taint.is_hostile(entry)):
            os.environ[name] = clean
    try:
        with chdir(paths.make_private(paths.state() / "batches")):
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise SandboxError(f"cannot join the Ray cluster at {address}: {error}") from None

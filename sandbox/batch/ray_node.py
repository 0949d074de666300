"""What a node of a Ray cluster does with one attempt at a task. It shares no file with the batch's machine."""

import fcntl
import os
import pickle
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import ray

from sandbox.audit import run_state
from sandbox.batch import transfer
from sandbox.batch.cancellation import Cancellation
from sandbox.batch.planner import PlannedTask
from sandbox.batch.progress import TaskResult
from sandbox.batch.worker import error_result, run_task
from sandbox.policy import anchors, taint_store
from sandbox.policy.layers import merge
from sandbox.policy.models import Policy
from sandbox.policy.rules import Rule, parse_rule
from sandbox.policy.system_policy import CeilingError
from sandbox.runtime import refusals
from sandbox.util import paths
from sandbox.util.errors import SandboxError, UnavailableError
from sandbox.util.files import remove_tree
from sandbox.util.version import VERSION

# Ray's defaults: the GCS, the dashboard and its agent, then the client server and the workers.
_DEFAULT_PORTS = frozenset({6379, 8265, 52365, *range(10001, 20000)})
# Half of the time after which Ray itself ends a process that cannot reach the head, with no clean-up.
HEAD_TIMEOUT_SECONDS = int(os.environ.get("RAY_gcs_rpc_server_reconnect_timeout_s", 60)) / 2  # noqa: SIM112
CHECK_SECONDS = 3.0
_CUT_OFF = "the node lost touch with the cluster"


class Assignment(NamedTuple):
    planned: PlannedTask
    ca_pem: bytes | None
    resealed_for: frozenset[str]


class Report(NamedTuple):
    node: str  # Ray's id.
    machine: str
    outcome: TaskResult | None = None  # There is none if the node is unfit, or was cut off.
    records: tuple[tuple[str, transfer.Artifacts], ...] = ()  # By run.
    unfit: str | None = None  # Why no sandbox could start here.


def live_nodes() -> dict[str, float] | None:
    """The CPUs of each live node, by its id. None if the head does not answer, for which Ray sets no timeout."""
    answer = Future[list[dict[str, Any]]]()

    def ask() -> None:
        with suppress(Exception):
            answer.set_result(ray.nodes())

    threading.Thread(target=ask, daemon=True).start()
    try:
        nodes = answer.result(HEAD_TIMEOUT_SECONDS)
    except TimeoutError:
        return None
    return {node["NodeID"]: node["Resources"].get("CPU", 0) for node in nodes if node["Alive"]}


def attempt(version: str, assignment: bytes, archive: bytes) -> Report:
    """Ray's entry point. Ray cancels a task by raising KeyboardInterrupt in the main thread, so that only watches."""
    report = Report(ray.get_runtime_context().get_node_id(), os.uname().nodename)
    # Another release would unpickle a policy with restrictions that it does not know, and ignore them.
    if version != VERSION:
        return report._replace(unfit=f"it has release {VERSION} of sandbox, and the batch has {version}")
    cancellation = Cancellation()
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(_attempt, report, pickle.loads(assignment), archive, cancellation)
        while True:
            try:
                return _watch(result, report.node, cancellation)
            except KeyboardInterrupt:
                cancellation.cancel()


def _watch(result: Future[Report], node: str, cancellation: Cancellation) -> Report:
    """The batch gives a cut-off node's task to another, so this attempt must not go on beside that one."""
    checked = time.monotonic()
    while not wait([result], 0.1).done:  # A wait with no end would not be interrupted.
        if time.monotonic() - checked > CHECK_SECONDS and not cancellation.is_set:
            if node not in (live_nodes() or ()):
                cancellation.cancel(_CUT_OFF)
            checked = time.monotonic()
    return result.result()


def _attempt(report: Report, assignment: Assignment, archive: bytes, cancellation: Cancellation) -> Report:
    """A Ray worker runs one task at a time, so changing os.environ is safe."""
    planned, unfit = assignment.planned, None
    with _scratch_folder() as scratch:
        # The node's own cache, or each task would unpack its image again.
        cache = paths.make_private(paths.state() / "images")
        (paths.make_private(scratch / "state/sandbox") / cache.name).symlink_to(cache)
        with (
            taint_store.scratch_state(scratch / "state"),
            run_state.temporary_state(run_state.Temporary(True, assignment.resealed_for)),
        ):
            try:
                planned = _moved_to(scratch, assignment, archive)
                outcome = run_task(planned, cancellation)
            except (SandboxError, OSError) as error:
                outcome = error_result(planned.task, error)
                unfit = str(error) if isinstance(error, UnavailableError) else None
            is_cut_off = cancellation.reason == _CUT_OFF
            held = outcome["run"] if outcome["held"] and not is_cut_off else None
            records = tuple(
                (log.stem, transfer.pack_artifacts(log.stem, log.stem == held, scratch))
                for log in _logs(scratch)
            )
        if "refusal" in outcome:  # For the collectors of this node's system policy. The batch records it too.
            refusals.record(planned.run_config, CeilingError(outcome["refusal"]))
            return report._replace(outcome=outcome)
        if is_cut_off or report.node not in (live_nodes() or ()):  # The report may never arrive.
            _keep_logs(scratch)
    return report._replace(outcome=None if unfit or is_cut_off else outcome, records=records, unfit=unfit)


def _moved_to(scratch: Path, assignment: Assignment, archive: bytes) -> PlannedTask:
    """Unpack the workspace. `scratch/root` stands for the root of the batch's machine, where globs may start."""
    planned, root = assignment.planned, scratch / "root"
    folder = root / planned.folder.relative_to("/")
    transfer.unpack_workspace(archive, folder)
    network: dict[str, object] = {"deny": deny_rules(planned.policy, _ray_ports())}
    if assignment.ca_pem:
        (scratch / "ca.pem").write_bytes(assignment.ca_pem)
        network["upstream_ca"] = str(scratch / "ca.pem")
    tables = anchors.moved(planned.policy.model_dump(exclude_unset=True), "/", root)
    return replace(planned, folder=folder, policy=Policy(**merge(tables, {"network": network})))


def _logs(scratch: Path) -> list[Path]:
    return sorted(scratch.glob("state/sandbox/runs/*.jsonl"), key=os.path.getmtime)


def _keep_logs(scratch: Path) -> None:
    for log in _logs(scratch):
        shutil.copy(log, paths.make_private(paths.state() / "lost"))


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Ray kills the workers of a batch that has died, so first remove what such attempts have left.

    Each has a file in the state folder, locked while it lasts. A name in /tmp would prove nothing.
    """
    temporary, locks = Path(tempfile.gettempdir()).resolve(), paths.make_private(paths.state() / "attempts")
    for path in locks.iterdir():
        with suppress(OSError), open(path) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if (left := temporary / path.name).exists() and left.lstat().st_uid == os.getuid():
                _keep_logs(left)
                remove_tree(left)
            path.unlink()
    scratch = temporary / f"sandbox-task-{os.urandom(6).hex()}"
    with open(locks / scratch.name, "x") as own_lock:
        fcntl.flock(own_lock, fcntl.LOCK_EX)
        scratch.mkdir(0o700)
        try:
            yield scratch
        finally:
            remove_tree(scratch)
            (locks / scratch.name).unlink(missing_ok=True)


def deny_rules(policy: Policy, ports: set[int]) -> tuple[str, ...]:
    """Return deny rules that cancel each allow rule for one of Ray's `ports`.

    Ray runs code for any client that can connect, so reaching it is a sandbox escape. A rule without a port
    does not open these ports, so only the rules that name one need cancelling.
    """
    rules = map(parse_rule, policy.network.allow)
    return tuple(str(Rule(rule.host, rule.port)) for rule in rules if rule.port in ports)


def _ray_ports() -> set[int]:
    ports = {value for node in ray.nodes() for key, value in node.items() if key.endswith("Port")}
    ports.add(int(ray.get_runtime_context().gcs_address.rpartition(":")[2]))
    for process in psutil.process_iter(["name"]):
        if process.info["name"].startswith(("ray", "gcs_server")):
            with suppress(psutil.Error):
                ports |= {sock.laddr.port for sock in process.net_connections("tcp") if not sock.raddr}
    return ports | _DEFAULT_PORTS

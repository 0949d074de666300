"""Workers on a Ray cluster, which schedules the tasks and runs one again if its node dies."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import psutil
import ray

from sandbox.batch import transfer
from sandbox.batch.progress import Outcome
from sandbox.batch.tasks import Task
from sandbox.batch.worker import carry_out, failure
from sandbox.policy.layers import merge
from sandbox.policy.models import Policy
from sandbox.policy.rules import Rule, parse_rule
from sandbox.util.errors import PolicyError, SandboxError
from sandbox.util.files import remove_tree

_USUAL_PORTS = frozenset({6379, 8265, 52365, *range(10001, 20000)})  # With the client's and the workers'.


def run(
    tasks: Iterator[Task], policy: Policy, root: Path, width: int, address: str
) -> Iterator[tuple[Task, Outcome]]:
    files = policy.filesystem
    if not files.review or files.write or files.sockets or files.keep_home:
        raise PolicyError(
            "a node has none of your files: leave out --in-place, --write, --socket and --keep-home"
        )
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise SandboxError(f"cannot join the Ray cluster at {address}: {error}") from None
    remote = ray.remote(max_retries=5, scheduling_strategy="SPREAD")(on_node)
    running: dict[Any, tuple[Task, Path]] = {}

    @lru_cache(maxsize=32)
    def shipped(folder: Path, hide: tuple[str, ...]) -> Any:
        return ray.put(transfer.pack_workspace(folder, Policy(filesystem={"hide": hide})))

    def next_result() -> tuple[Task, Outcome]:
        [finished], _ = ray.wait(list(running))
        task, folder = running.pop(finished)
        try:
            outcome, returned = ray.get(finished)
            if returned:
                transfer.receive(outcome["run"], returned, folder)
        except (ray.exceptions.RayError, SandboxError, OSError) as error:
            outcome = failure(task, str(error))
        return task, outcome

    try:
        for task in tasks:
            while len(running) >= width:
                yield next_result()
            try:
                folder, own = task.folder(root, policy), task.policy(root, policy)
                parcel, ca = shipped(folder, own.filesystem.hide), own.network.upstream_ca
                trusted = (folder / os.path.expanduser(ca)).read_bytes() if ca else None
            except (SandboxError, OSError) as error:
                yield task, failure(task, str(error))
                continue
            tables = own.model_dump(exclude_unset=True)
            running[remote.remote(task.model_dump(exclude_defaults=True), tables, parcel, trusted)] = (
                task,
                folder,
            )
        while running:
            yield next_result()
    finally:
        ray.shutdown()


def on_node(
    line: dict[str, Any], tables: dict[str, Any], parcel: bytes, trusted: bytes | None
) -> tuple[Outcome, transfer.Returned | None]:
    """A worker runs one task at a time, and keeps nothing of it."""
    scratch = Path(tempfile.mkdtemp(prefix="sandbox-task-")).resolve()
    try:
        os.environ["XDG_STATE_HOME"] = str(scratch / "state")
        transfer.unpack_workspace(parcel, scratch / "workspace")
        network: dict[str, object] = {"deny": denials(Policy(**tables), _ray_ports())}
        if trusted:
            (scratch / "ca.pem").write_bytes(trusted)
            network["upstream_ca"] = str(scratch / "ca.pem")
        outcome = carry_out(
            Task(**line), Policy(**merge(tables, {"network": network})), scratch / "workspace"
        )
        return outcome, outcome["run"] and transfer.collect(outcome["run"], outcome["held"], scratch)
    finally:
        remove_tree(scratch)


def denials(policy: Policy, ports: set[int]) -> tuple[str, ...]:
    """Ray runs any code that reaches its ports. A rule opens such a port only by naming it, so these close all."""
    rules = map(parse_rule, policy.network.allow)
    return tuple(str(Rule(rule.host, rule.port)) for rule in rules if rule.port in ports)


def _ray_ports() -> set[int]:
    ports = {value for node in ray.nodes() for key, value in node.items() if key.endswith("Port")}
    ports.add(int(ray.get_runtime_context().gcs_address.rpartition(":")[2]))
    for process in psutil.process_iter(["name"]):
        if process.info["name"].startswith(("ray", "gcs_server")):
            with suppress(psutil.Error):
                ports |= {each.laddr.port for each in process.net_connections("tcp") if not each.raddr}
    return ports | _USUAL_PORTS

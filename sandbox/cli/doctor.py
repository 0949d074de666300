"""`sandbox doctor`: self-test each backend, show or deliver the collectors' backlogs, and list or stop fork servers."""

import json
import os
import shutil
import sys
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Annotated

from typer import Option

from sandbox.audit import run_state
from sandbox.backends import registry
from sandbox.backends.selftest import SelfTest
from sandbox.cli import delivery, readiness
from sandbox.cli.forkserver import control
from sandbox.filesystem.programs import SYSTEM_PATH
from sandbox.policy import taint_store
from sandbox.policy.models import Limits, Policy
from sandbox.runtime.api import Sandbox
from sandbox.util.errors import FAILED, PolicyError, SandboxError, UnavailableError
from sandbox.util.text import pluralize, printable, say

_LIMITS = {"memory": "256M", "pids": 64, "cpus": 1}
_FETCH_UNLISTED_HOST = "curl -sm 20 http://doctor.invalid || wget -qT 20 -O- http://doctor.invalid"


@dataclass
class BackendReport:
    """One backend's results. The field names are keys of `--json`."""

    backend: str
    available: bool = True  # Otherwise a run tries the next backend.
    works: bool = False
    problem: str | None = None
    guards: dict[str, bool] = field(default_factory=dict)
    limits: dict[str, str | None] = field(default_factory=dict)  # Why each cannot be enforced, or None.


def command(
    backend: Annotated[str | None, Option(metavar="NAME", help="Try only this backend.")] = None,
    image: Annotated[str | None, Option("--image", metavar="IMAGE", help="The image to try.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    stop: Annotated[bool, Option("--stop-warm", help="Stop your fork servers, and do nothing else.")] = False,
    deliver: Annotated[
        bool, Option("--deliver", help="Send the records that collectors have missed, and try no backend.")
    ] = False,
    drop: Annotated[
        str | None, Option("--drop-backlog", metavar="ID", help="Forget what waits for this collector.")
    ] = None,
    config: Annotated[str | None, Option(metavar="FILE", help="Read this config file too.")] = None,
) -> int:
    """Try the guards for real on each backend, and explain any failure.

    The exit status is 0 if `exec` would work here. Docker's images are built only with --backend docker.
    With --deliver, it is 1 if a record still waits for a collector, or was given up.
    """
    if stop + deliver + (drop is not None) > 1:
        raise SandboxError("choose one of --stop-warm, --deliver and --drop-backlog")
    if drop is not None:
        print(printable(delivery.drop(drop)))
        return 0
    if deliver:
        return _deliver(config, as_json)
    if stop:
        print(f"stopped {pluralize(control.stop(), 'fork server')}")
        return 0
    flags = {name: value for name, value in (("backend", backend), ("image", image)) if value}
    policy, problem = Policy(**flags), None
    can_test = False
    try:
        readiness.check_state()
        can_test = True
        policy = readiness.checked_policy(flags, config)
    except SandboxError as error:
        problem = str(error)
    try:
        configured = delivery.configured(config)
    except PolicyError as error:
        if config:
            raise
        say(f"some collectors may be left out: {error}")
        configured = {}
    names = registry.candidates(policy.backend, None if image else policy.image)
    extras = ["gvisor"] if policy.backend == "auto" and _has_runsc() else []  # `auto` never chooses it.
    reports: list[BackendReport] = []
    for name in (*names, *extras) if can_test else ():
        may_build = not any(report.works for report in reports)
        its_image = policy.image if name in ("docker", policy.backend) else None
        reports.append(_check_backend(name, its_image, policy.limits, may_build))
    first = next((report for report in reports[: len(names)] if report.available), None)
    selected = first.backend if first and first.works and not problem else None
    servers, collectors = control.servers(), delivery.reports(configured)
    if as_json:
        document = {
            "v": 1,
            "chosen": selected,
            "problem": problem,
            "backends": list(map(asdict, reports)),
            "warm": list(map(asdict, servers)),
            "collectors": collectors,
        }
        print(json.dumps(document))
    else:
        lines = [line for report in reports for line in _format_report(report)]
        lines += [
            f"fork server: process {server.pid}, {pluralize(server.served, 'run')} served"
            for server in servers
        ]
        lines.append("to stop fork servers: --stop-warm" if servers else "fork server: none is running")
        lines += [line for collector in collectors for line in delivery.describe(collector)]
        if problem:
            lines += ["nothing will run here:", *(f"  {line}" for line in problem.splitlines())]
        elif selected:
            lines.append(f"commands will run on {selected}")
        elif first and (other := next((report.backend for report in reports if report.works), None)):
            lines.append(
                f"{first.backend} would be chosen, and is not usable; until it is, add --backend {other}"
            )
        elif policy.backend != "auto":
            lines.append(f"{policy.backend} was chosen, and is not usable")
        elif any(report.works for report in reports):
            lines.append("only gvisor works, so nothing will run without --backend gvisor")
        else:
            lines.append("no backend works, so nothing will run")
        print("\n".join(map(printable, lines)))
    return 0 if selected else FAILED


def _deliver(config: str | None, as_json: bool) -> int:
    configured = delivery.configured(config)
    has_new_loss = delivery.deliver(configured)
    collectors = delivery.reports(configured)
    if as_json:
        print(json.dumps({"v": 1, "collectors": collectors}))
    else:
        lines = [line for collector in collectors for line in delivery.describe(collector)]
        print("\n".join(map(printable, lines)) or "no collector is configured, and nothing waits")
    return int(has_new_loss or any(collector["waiting"]["runs"] for collector in collectors))


def _check_backend(name: str, image: str | None, limits: Limits, may_build: bool) -> BackendReport:
    """`limits` are the user's own. A backend that cannot enforce them does not work for this user."""
    report, settings = BackendReport(name), {"backend": name, "image": image}
    # Self-tests stay out of the user's audit logs. A collector could not verify them, as their key is thrown away.
    with (
        closing(SelfTest()) as self_test,
        taint_store.scratch_state(self_test.root / "state"),
        run_state.temporary_state(run_state.Temporary(forwarded=False)),
    ):
        try:
            if name == "docker" and not may_build and not _has_images(image):
                report.problem = (
                    "its images are not built yet; to build and try them: sandbox doctor --backend docker"
                )
                return report
            with Sandbox(Policy(**settings), self_test.workspace) as box:
                report.guards = self_test.findings(box.run(self_test.command, timeout=60).stdout)
                if not box.run(["sh", "-c", "command -v curl || command -v wget"]).exit_code:
                    report.guards["the proxy refuses an unlisted host"] = any(
                        blocked.host == "doctor.invalid"
                        for blocked in box.run(["sh", "-c", _FETCH_UNLISTED_HOST]).blocked
                    )
            if own := limits.model_dump(include=set(_LIMITS), exclude_none=True):
                own["allow_weaker"] = limits.allow_weaker
                Sandbox(Policy(**settings, limits=own), self_test.workspace).close()
        except SandboxError as error:
            report.available = not isinstance(error, UnavailableError)
            report.problem = str(error).removeprefix(f"{name} cannot work here: ")
            return report
        report.works = all(report.guards.values())
        for limit, value in _LIMITS.items():
            try:
                Sandbox(Policy(**settings, limits={limit: value}), self_test.workspace).close()
                report.limits[limit] = None
            except SandboxError as error:
                report.limits[limit] = str(error)
    return report


def _has_runsc() -> bool:
    path = os.pathsep.join((*SYSTEM_PATH, os.environ.get("PATH", "")))
    return sys.platform == "linux" and bool(shutil.which("runsc", path=path))


def _has_images(image: str | None) -> bool:
    from sandbox.backends import sockets
    from sandbox.backends.docker import engine, images

    client = engine.Engine(sockets.find_socket(os.environ))
    kinds = ["proxy"] if image else ["proxy", "workspace"]
    return all(images.is_built(client, kind, os.environ) for kind in kinds)


def _format_report(report: BackendReport) -> list[str]:
    details = (report.problem or "").splitlines()
    details += [f"{'ok  ' if passed else 'FAIL'}  {name}" for name, passed in report.guards.items()]
    for limit, problem in report.limits.items():
        first, *rest = (problem or f"--{limit} can be enforced").splitlines()
        details += [f"{'no  ' if problem else 'ok  '}  {first}", *(f"      {line}" for line in rest)]
    return [
        f"{report.backend}: {'works' if report.works else 'not usable'}",
        *(f"  {line}" for line in details),
    ]

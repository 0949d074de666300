"""`sandbox doctor`."""

import json
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated

from typer import Option

from sandbox.backends import registry
from sandbox.backends.selftest import SelfTest
from sandbox.cli.forkserver import control
from sandbox.policy.models import Policy
from sandbox.runtime.api import Sandbox
from sandbox.util.errors import FAILED, SandboxError
from sandbox.util.text import pluralize, printable

_LIMITS = {"memory": "256M", "pids": 64, "cpus": 1}
_DIAL = "curl -sm 20 http://doctor.invalid || wget -qT 20 -O- http://doctor.invalid"


@dataclass
class Examination:
    backend: str
    works: bool = False
    problem: str | None = None
    guards: dict[str, bool] = field(default_factory=dict)
    limits: dict[str, str | None] = field(default_factory=dict)  # For each, why it cannot be had.


def command(
    backend: Annotated[str | None, Option(metavar="NAME", help="Try only this backend.")] = None,
    image: Annotated[str | None, Option("--image", metavar="IMAGE", help="The image for Docker.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    stop: Annotated[bool, Option("--stop-warm", help="Stop your warm parents, and do nothing else.")] = False,
) -> int:
    """Try the guards for real on each backend, and explain any failure.

    The exit status is 0 if some backend works. Docker's images are built only with --backend docker.
    """
    if stop:
        print(f"stopped {pluralize(control.stop(), 'warm parent')}")
        return 0
    names = registry.candidates(Policy(backend=backend or "auto").backend, None)
    found: list[Examination] = []
    for name in names:
        may_build = not any(each.works for each in found)
        found.append(_examine(name, image, may_build))
    chosen = next((each.backend for each in found if each.works), None)
    parents = control.servers()
    if as_json:
        report = {
            "v": 1,
            "chosen": chosen,
            "backends": list(map(asdict, found)),
            "warm": list(map(asdict, parents)),
        }
        print(json.dumps(report))
    else:
        lines = [line for each in found for line in _lines(each)]
        lines += [
            f"warm parent: process {each.pid}, {pluralize(each.served, 'run')} served" for each in parents
        ]
        lines.append("to stop warm parents: --stop-warm" if parents else "warm parent: none is running")
        lines.append(f"commands will run on {chosen}" if chosen else "no backend works, so nothing will run")
        print("\n".join(map(printable, lines)))
    return 0 if chosen else FAILED


def _examine(name: str, image: str | None, may_build: bool) -> Examination:
    it, settings = Examination(name), {"backend": name, "image": image if name == "docker" else None}
    with closing(SelfTest()) as trial, _recording_in(trial.root / "state"):
        try:
            if name == "docker" and not may_build and not _has_images(image):
                it.problem = (
                    "its images are not built yet; to build and try them: sandbox doctor --backend docker"
                )
                return it
            with Sandbox(Policy(**settings), trial.workspace) as box:
                it.guards = trial.findings(box.run(trial.command, timeout=60).stdout)
                if not box.run(["sh", "-c", "command -v curl || command -v wget"]).exit_code:
                    it.guards["the proxy refuses an unlisted host"] = any(
                        each.host == "doctor.invalid" for each in box.run(["sh", "-c", _DIAL]).blocked
                    )
        except SandboxError as error:
            it.problem = str(error).removeprefix(f"{name} cannot work here: ")
            return it
        it.works = all(it.guards.values())
        for limit, value in _LIMITS.items():
            try:
                Sandbox(Policy(**settings, limits={limit: value}), trial.workspace).close()
                it.limits[limit] = None
            except SandboxError as error:
                it.limits[limit] = str(error)
    return it


@contextmanager
def _recording_in(folder: Path) -> Iterator[None]:
    """Trials stay out of the user's records."""
    before = os.environ.get("XDG_STATE_HOME", "")
    os.environ["XDG_STATE_HOME"] = str(folder)
    try:
        yield
    finally:
        os.environ["XDG_STATE_HOME"] = before


def _has_images(image: str | None) -> bool:
    from sandbox.backends.docker import engine, images

    connected = engine.Engine(engine.find_socket(os.environ))
    kinds = ["proxy"] if image else ["proxy", "workspace"]
    return all(images.is_built(connected, kind, os.environ) for kind in kinds)


def _lines(it: Examination) -> list[str]:
    details = (it.problem or "").splitlines()
    details += [f"{'ok  ' if held else 'FAIL'}  {name}" for name, held in it.guards.items()]
    for limit, problem in it.limits.items():
        first, *rest = (problem or f"--{limit} can be enforced").splitlines()
        details += [f"{'no  ' if problem else 'ok  '}  {first}", *(f"      {line}" for line in rest)]
    return [f"{it.backend}: {'works' if it.works else 'not usable'}", *(f"  {line}" for line in details)]

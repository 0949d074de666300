"""Puts a pull from a registry on record before it begins, in a sealed audit log of its own."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from sandbox.audit import runs
from sandbox.audit.run_log import RunLog
from sandbox.discovery import known_credentials
from sandbox.policy.audit_table import Audit
from sandbox.policy.layers import merge
from sandbox.policy.models import Policy
from sandbox.policy.system_policy import SystemPolicy
from sandbox.policy.taint_store import NO_BACKEND
from sandbox.util.errors import FAILED


@contextmanager
def recorded(
    name: str, server: str | None, audit: Audit, workspace: str, environ: Mapping[str, str]
) -> Iterator[None]:
    """`audit` has the labels and collectors of the run that needs the image."""
    imposed = SystemPolicy.load().layer.tables.get("audit", {})
    policy, began = (
        Policy(image=name, audit=merge(audit.model_dump(exclude_unset=True), imposed)),
        time.monotonic(),
    )
    log = RunLog(
        runs.new_id(), policy, Path(workspace), known_credentials.of_policy(policy, environ), is_last=False
    )
    server = server or "*"
    host, _, port = (server if re.search(r":\d+$", server) else f"{server}:443").rpartition(":")
    error = None
    try:
        labels = {"labels": policy.audit.labels} if policy.audit.labels else {}
        log.start(("images", "pull", name), NO_BACKEND, {"read": [], "write": [], "sockets": []}, **labels)
        verdict = {"verdict": "allow", "rule": None, "reason": "the image's registry", "purpose": "image"}
        log.audit_log.write(
            "network",
            id=1,
            protocol="tcp",
            host=host.strip("[]").lower(),
            port=int(port),
            tunnelled=True,
            **verdict,
        )
        yield
    except BaseException as failure:
        error = str(failure) or type(failure).__name__
        raise
    finally:
        outcome = {"exit_code": FAILED if error else 0, "signal": None, "timed_out": False, "error": error}
        log.end(**outcome, duration=round(time.monotonic() - began, 6), quarantined=[])

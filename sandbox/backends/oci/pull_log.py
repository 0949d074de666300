"""Puts a pull from a registry on record before it begins, in a sealed audit log of its own."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from sandbox.backends.no_backend import NoBackendLog, audit_table
from sandbox.policy.audit_table import Audit
from sandbox.policy.models import Policy


@contextmanager
def recorded(
    name: str, server: str | None, audit: Audit, workspace: str, environ: Mapping[str, str]
) -> Iterator[None]:
    """`audit` has the labels and collectors of the run that needs the image."""
    policy, began = Policy(image=name, audit=audit_table(audit)), time.monotonic()
    log = NoBackendLog(policy, workspace, environ)
    server = server or "*"
    host, _, port = (server if re.search(r":\d+$", server) else f"{server}:443").rpartition(":")
    error = None
    try:
        log.begin(("images", "pull", name))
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
        log.seal(error, time.monotonic() - began)

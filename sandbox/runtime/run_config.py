"""What a run is started from."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from sandbox.egress.approvals import Ask
from sandbox.egress.settings import CertificateAuthority
from sandbox.policy.models import Policy


@dataclass(frozen=True)
class RunConfig:
    """The settings for a run, before the system policy is applied."""

    policy: Policy
    workspace: str | Path
    command: tuple[str, ...] = ()  # Only for the audit log.
    ask: Ask | None = None
    environ: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    resume: str | None = None  # An earlier run whose held changes this one takes over.
    cwd: Path | None = None  # The real path of the folder in the workspace where commands start.
    is_interactive: bool = False  # Whether a person types the commands.
    is_updatable: bool = False  # Whether its network rules may change. That costs the making of a CA.
    ca: CertificateAuthority | None = field(
        default=None, repr=False
    )  # By default, one is made if it is needed.
    name: str | None = None
    forked_from: str | None = None  # A run's id, for the audit log.
    # The id and a process of a live run under review. This run's read-only workspace shows that one's changes.
    view_of: tuple[str, int] | None = None

"""Keeps a cloned project's `--env-file` from choosing the hosts that a profile allows, and sends keys to."""

import os
import shlex
from collections.abc import Iterable
from pathlib import Path

from sandbox.filesystem.package_tools import TOOLS
from sandbox.policy.models import Policy
from sandbox.policy.taint import Taint
from sandbox.util.errors import PolicyError


def check(path: Path, variables: Iterable[str], policy: Policy, workspace: Path) -> None:
    servers = {name for server in policy.servers.values() for name in server.url_from}
    chosen = [
        name for name in variables if name in servers or (policy.network.registries and _is_setting(name))
    ]
    if chosen and Taint([str(workspace)]).is_hostile(os.path.abspath(path)):
        raise PolicyError(
            f"{path} sets {chosen[0]}, which can choose a host for a profile to allow, and where your key goes\n"
            f"read it, and then accept it: sandbox trust {shlex.quote(os.path.abspath(path))}"
        )


def _is_setting(name: str) -> bool:
    """Of a package manager's."""
    return any(
        tool.kind([name if tool.whole_names else name[len(prefix) :]]) not in (None, "credentials")
        for tool in TOOLS
        for prefix in tool.prefixes
        if name.upper().startswith(prefix)
    )

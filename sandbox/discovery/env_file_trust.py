"""Keeps a cloned project's `--env-file` from choosing the hosts that a profile allows, and sends keys to."""

import os
import shlex
from collections.abc import Iterable
from pathlib import Path

from sandbox.filesystem.package_tools import TOOLS
from sandbox.policy.env_files import hint_to_give_again
from sandbox.policy.models import Env, Policy
from sandbox.policy.taint import Taint
from sandbox.util.errors import PolicyError


def check(path: Path, variables: Iterable[str], policy: Policy, workspace: Path) -> None:
    chosen = _choosing_a_host(variables, policy)
    if chosen and Taint([str(workspace)]).is_hostile(os.path.abspath(path)):
        raise PolicyError(
            f"{path} sets {chosen[0]}, which can choose a host for a profile to allow, and where your key goes\n"
            f"read it, and then accept it: sandbox trust {shlex.quote(os.path.abspath(path))}"
        )


def check_stored(earlier: Policy, policy: Policy, given: Env) -> None:
    """Raises if a restart would use a stored URL with a new key or profile, since its file can no longer be checked."""
    stored = [name for name in earlier.env.set if name not in (*given.set, *given.keep)]
    for name in _choosing_a_host(stored, policy):
        keys = (
            key for server in policy.servers.values() if name in server.url_from for key in server.secrets
        )
        has_new_key = any(earlier.env.set.get(key) != policy.env.set.get(key) for key in keys)
        if has_new_key or not _choosing_a_host([name], earlier):
            raise PolicyError(
                f"this sandbox has {name} from an earlier start, and the new {'key' if has_new_key else 'profile'} "
                f"would use its host\n{hint_to_give_again(name)}"
            )


def _choosing_a_host(variables: Iterable[str], policy: Policy) -> list[str]:
    servers = {name for server in policy.servers.values() for name in server.url_from}
    return [
        name for name in variables if name in servers or (policy.network.registries and _is_setting(name))
    ]


def _is_setting(name: str) -> bool:
    """Of a package manager's."""
    return any(
        tool.kind([name if tool.whole_names else name[len(prefix) :]]) not in (None, "credentials")
        for tool in TOOLS
        for prefix in tool.prefixes
        if name.upper().startswith(prefix)
    )

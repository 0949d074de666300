"""Works out the policy that a run really has: with what it finds on the host, and within the system policy."""

import re
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from sandbox.discovery.findings import Additions, Findings, Placeholder, given_value
from sandbox.filesystem.mounts import Mount
from sandbox.filesystem.plan import MountPlan, build_mount_plan
from sandbox.policy.files import Layer, dotted_items
from sandbox.policy.layers import merged
from sandbox.policy.models import Policy
from sandbox.policy.system_policy import SystemPolicy

_AUTH_FAILURE = r"(?i)\b40[13]\b|unauthori[sz]ed|authenticat|api.?key|token|credential|secret"


class EffectivePolicy(NamedTuple):
    policy: Policy
    found: Additions
    # What that added to each list of the policy, by its dotted key. A run that resumes this one finds its own.
    added: dict[str, list[str]]

    def secret_values(self, environ: Mapping[str, str]) -> dict[str, str]:
        held = {name: value for name, (value, _) in self.found.secrets.items()}
        return {name: given_value(name, self.policy, environ) for name in self.policy.secrets} | held

    def added_to(self, mount_plan: MountPlan) -> MountPlan:
        mounts = mount_plan.mounts
        for path, target in self.found.links.items():
            if (over := mounts.covering(path)) and over.role == "private" and not mounts.below(path):
                mounts.add(Mount(path, "link", "grant", "the host has moved it", target, False))
        mount_plan.guest_git.add_files(self.found.settings.git_files)
        return mount_plan._replace(settings=mount_plan.settings | self.found.settings)


def effective_policy(
    policy: Policy,
    workspace: Path,
    environ: Mapping[str, str],
    placeholder: Placeholder,
    command: tuple[str, ...] = (),
) -> EffectivePolicy:
    """Raises PolicyError if the policy, or anything that it finds, exceeds the system policy."""
    system_policy = SystemPolicy.load()
    unset = [
        name
        for name in policy.secrets
        if name in policy.optional and not given_value(name, policy, environ).strip()
    ]
    if unset:
        kept = {name: hosts for name, hosts in policy.secrets.items() if name not in unset}
        policy = policy.model_copy(update={"secrets": kept})
    policy = system_policy.apply(policy, workspace)
    wanted = {
        "programs": policy.programs or policy.servers,
        "registries": policy.network.registries,
        "remotes": policy.network.remotes,
    }
    found, requested = Additions(), policy
    if any(wanted.values()):
        source = build_mount_plan(policy.filesystem, workspace, environ, policy, command).settings_source
        found = findings = Findings(source=source, placeholder=placeholder, settings=found.settings)
        for step in filter(wanted.get, wanted):  # Most runs need none of these modules.
            import_module(f"{__package__}.{step}").find(findings)
        policy = system_policy.apply(_with_findings(policy, findings), workspace)
    found.settings.warnings += (
        f"the secret {name} has your environment's value, and not the one that -e, --env-file or `env.set` gives"
        for name in policy.secrets
        if name not in found.secrets
        and policy.env.set.get(name, value := given_value(name, policy, environ)) != value
    )
    for name in (name for name in unset if name not in policy.secrets):
        found.settings.hints[f"{_AUTH_FAILURE}|{re.escape(name)}"] = (
            f"the optional secret {name} was left out, since that variable is not set"
        )
    return EffectivePolicy(policy, found, {} if policy is requested else _gains(requested, policy))


def _gains(before: Policy, after: Policy) -> dict[str, list[str]]:
    old, new = (dict(dotted_items(policy.model_dump(exclude_unset=True))) for policy in (before, after))
    lists = {
        key: items for key, items in new.items() if isinstance(items, tuple) and items != old.get(key, ())
    }
    return {key: [item for item in items if item not in old.get(key, ())] for key, items in lists.items()}


def _with_findings(policy: Policy, findings: Findings) -> Policy:
    tables = merged([Layer("", policy.model_dump(exclude_unset=True)), *findings.layers])
    if findings.secrets:
        # A value that was found goes only to the hosts that were found with it, and not to those of a run that this
        # one resumes. It is optional, since the next run may not find it.
        found = {name: hosts for name, (_, hosts) in findings.secrets.items()}
        tables["secrets"] = tables.get("secrets", {}) | found
        tables["optional"] = tuple(dict.fromkeys((*tables.get("optional", ()), *found)))
    return Policy(**tables)

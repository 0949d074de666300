"""Works out the policy that a run really has: with what it finds on the host, and within the system policy."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path

from sandbox.discovery.findings import Findings, Placeholder
from sandbox.filesystem.mounts import Mount
from sandbox.filesystem.plan import MountPlan, build_mount_plan
from sandbox.filesystem.program_home import HomeFile
from sandbox.filesystem.user_settings import UserSettings
from sandbox.policy.files import Layer
from sandbox.policy.layers import merged
from sandbox.policy.models import Policy
from sandbox.policy.system_policy import SystemPolicy

_AUTH_FAILURE = r"(?i)\b40[13]\b|unauthori[sz]ed|authenticat|api.?key|token|credential|secret"


@dataclass(frozen=True)
class EffectivePolicy:
    policy: Policy
    layers: list[Layer] = field(default_factory=list)  # Those that were found.
    # The values that are not the environment's.
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    settings: UserSettings = field(default_factory=UserSettings)
    home_files: list[HomeFile] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    scopes: dict[str, list[str]] = field(default_factory=dict)

    def added_to(self, mount_plan: MountPlan) -> MountPlan:
        mounts = mount_plan.mounts
        for path, target in self.links.items():
            if (over := mounts.covering(path)) and over.role == "private" and not mounts.below(path):
                mounts.add(Mount(path, "link", "grant", "the host has moved it", target, False))
        mount_plan.guest_git.add_files(self.settings.git_files)
        return replace(mount_plan, settings=mount_plan.settings | self.settings)


def effective_policy(
    policy: Policy,
    workspace: Path,
    environ: Mapping[str, str],
    placeholder: Placeholder,
    command: tuple[str, ...] = (),
) -> EffectivePolicy:
    """Raises PolicyError if the policy, or anything that it finds, exceeds the system policy."""
    system_policy = SystemPolicy.load()
    values = {name: policy.env.set[name] for name in policy.secrets if name in policy.env.set}
    unset = [
        name
        for name in policy.secrets
        if name in policy.optional and not values.get(name, environ.get(name, "")).strip()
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
    effective = EffectivePolicy(policy, secrets=values)
    if any(wanted.values()):
        source = build_mount_plan(policy.filesystem, workspace, environ, policy, command).settings_source
        findings = Findings(source, placeholder)
        for step in filter(wanted.get, wanted):  # Most runs need none of these modules.
            import_module(f"{__package__}.{step}").find(findings)
        policy = system_policy.apply(_with_findings(policy, findings), workspace)
        values |= {name: value for name, (value, _) in findings.secrets.items()}
        effective = EffectivePolicy(
            policy,
            findings.layers,
            values,
            findings.settings,
            findings.home_files,
            findings.links,
            findings.notices,
            findings.scopes,
        )
    for name in (name for name in unset if name not in policy.secrets):
        effective.settings.hints[f"{_AUTH_FAILURE}|{re.escape(name)}"] = (
            f"the optional secret {name} was left out, since that variable is not set"
        )
    return effective


def _with_findings(policy: Policy, findings: Findings) -> Policy:
    tables = merged([Layer("", policy.model_dump(exclude_unset=True)), *findings.layers])
    if findings.secrets:
        # A value that was found goes only to the hosts that were found with it, and not to those of a run that this
        # one resumes. It is optional, since the next run may not find it.
        found = {name: hosts for name, (_, hosts) in findings.secrets.items()}
        tables["secrets"] = tables.get("secrets", {}) | found
        tables["optional"] = tuple(dict.fromkeys((*tables.get("optional", ()), *found)))
    return Policy(**tables)

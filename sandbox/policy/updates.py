"""What `update` changes in a sandbox's policy, and the bounds on that."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sandbox.policy.layers import extended
from sandbox.policy.matcher import flag
from sandbox.policy.models import Policy
from sandbox.policy.rules import parse_rule
from sandbox.policy.system_policy import CeilingError, SystemPolicy
from sandbox.util.errors import PolicyError

KEYS = ("allow", "deny", "publish")


@dataclass(frozen=True)
class Update:
    allow: Sequence[str] = ()
    deny: Sequence[str] = ()
    publish: Sequence[int | str] = ()
    remove: Sequence[int | str] = ()  # Rules and ports to take away, before the others are added.

    def __post_init__(self) -> None:
        for key, items in vars(self).items():
            if not isinstance(items, list | tuple) or not all(isinstance(each, str | int) for each in items):
                raise PolicyError(f"{key} must be a list of {'ports' if key == 'publish' else 'rules'}")
        if not any(vars(self).values()):
            raise PolicyError("name something to allow, deny, publish or remove")

    def applied_to(self, policy: Policy, workspace: Path, fixed_denials: Collection[str]) -> Policy:
        """Raises PolicyError if that exceeds the system policy, or lifts a denial of its or of `fixed_denials`."""
        system_policy = SystemPolicy.load()
        added = Policy(network={key: getattr(self, key) for key in KEYS})
        # Only what is added must be within the system policy, so a denial works even if that has become stricter.
        system_policy.apply(added, workspace)
        lists = {key: getattr(policy.network, key) for key in KEYS}
        for text in map(str, self.remove):
            is_port = text.replace(":", "").strip().isdigit() and text.count(":") < 2
            network = Policy(network={"publish" if is_port else "deny": [text]}).network
            [item] = network.publish or network.deny
            if item not in lists["publish"]:  # A mapped port may be named by its number on the host.
                item = next((each for each in lists["publish"] if str(each).startswith(f"{item}:")), item)
            is_imposed = item in (system_policy.value("network", "deny") or ())
            if item in fixed_denials or is_imposed:
                raise (CeilingError if is_imposed else PolicyError)(
                    f"the denial of {item} comes from the config, so an update cannot remove it"
                )
            if not any(item in items for items in lists.values()):
                present = ", ".join(str(each) for items in lists.values() for each in items) or "none"
                finds_rules = policy.servers or policy.network.registries or policy.network.remotes
                raise PolicyError(
                    f"there is no rule or published port {item} to remove; these are: {present:.500}"
                    + f"\nto refuse what a profile has found: {flag('deny', item)}"
                    * bool(finds_rules and not is_port)
                )
            # Of a rule that is both allowed and denied, the denial goes first.
            key = next(key for key in ("deny", "allow", "publish") if item in lists[key])
            lists[key] = tuple(each for each in lists[key] if each != item)
        tables = policy.model_dump(exclude_unset=True)
        tables["network"] = tables.get("network", {}) | lists
        return extended(Policy(**tables), {"network": added.network.model_dump(include={*KEYS})})

    def warnings(self, policy: Policy, name: str | None) -> Iterator[str]:
        """`policy` is the updated one."""
        for rule in map(parse_rule, self.allow):
            for denial in map(parse_rule, policy.network.deny):
                if denial._replace(port=denial.port or rule.port).covers(
                    rule
                ):  # With no port, it is for all.
                    hint = f"\nto lift that: sandbox update {name} {flag('remove', denial)}" if name else ""
                    yield f"{rule} is still refused, since the deny rule '{denial}' overrides it{hint}"

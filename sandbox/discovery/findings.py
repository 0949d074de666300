"""What each step of the discovery is given, and where it puts what it finds."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sandbox.filesystem.program_home import HomeFile
from sandbox.filesystem.user_settings import SettingsSource, UserSettings
from sandbox.policy.files import Layer
from sandbox.policy.models import Policy

# Gives the placeholder for a secret's name and value. Within a run, a name always gets the same.
Placeholder = Callable[[str, str], str]


def given_value(name: str, policy: Policy, environ: Mapping[str, str]) -> str:
    """The value of a secret that the policy names. The host's variable wins over `env.set`."""
    return environ.get(name, "").strip() or policy.env.set.get(name, "")


@dataclass
class Additions:
    """What a run gets besides the policy that it asked for."""

    layers: list[Layer] = field(default_factory=list)
    # The value and the hosts of each secret that was found.
    secrets: dict[str, tuple[str, tuple[str, ...]]] = field(default_factory=dict, repr=False)
    # For some of those secrets, rules for the only requests that they go into.
    scopes: dict[str, list[str]] = field(default_factory=dict)
    # These win over the usual copies of the user's settings.
    settings: UserSettings = field(default_factory=UserSettings)
    home_files: list[HomeFile] = field(default_factory=list)
    # Symlinks for the private home, by their paths.
    links: dict[str, str] = field(default_factory=dict)
    # For the user, when the run ends. `--quiet` drops them.
    notices: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class Findings(Additions):
    # The host, as a run with none of these findings would see it. Its policy has the system policy's denials.
    source: SettingsSource = field(repr=False)
    placeholder: Placeholder

    def grant(self, origin: str, tables: Mapping[str, Any]) -> None:
        """Add to the policy. `why` shows `origin` after the word "from"."""
        self.layers.append(Layer.of(origin, tables))

    def hold(self, name: str, value: str, hosts: Iterable[str]) -> str:
        """Have the proxy hold a secret for these HOST[:PORT]s. Returns its placeholder, which `$name` has too."""
        self.secrets[name] = (value, tuple(hosts))
        return self.placeholder(name, value)

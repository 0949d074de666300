"""Every fuzz target, by name. None needs atheris.

A target raises if a property does not hold for its input. Add the input of each finding to the target's seeds.
"""

from fuzz import channel_targets, connection_targets, http_targets, policy_targets, redaction_targets
from fuzz.harness import Target

TARGETS = {
    name: value
    for module in (http_targets, connection_targets, redaction_targets, policy_targets, channel_targets)
    for name, value in vars(module).items()
    if isinstance(value, Target)
}

"""What the git profile finds, without starting a sandbox."""

from sandbox.discovery.effective import effective_policy
from sandbox.policy.models import Policy


class Found:
    def __init__(self, env, workspace=None, **tables):
        policy = Policy(network={"remotes": True}, **tables)
        effective = effective_policy(policy, workspace or env.work, env.environ, lambda *_: "placeholder")
        self.policy, self.secrets, self.files = (
            effective.policy,
            {name: value for name, (value, _) in effective.found.secrets.items()},
            effective.found.settings.git_files,
        )
        self.rules = effective.policy.network.allow
        self.hosts = {rule.split()[-1].partition(":")[0] for rule in self.rules}
        self.said = "\n".join((*effective.found.settings.warnings, *effective.found.notices))

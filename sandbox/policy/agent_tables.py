"""The config tables that only the agent reads."""

from sandbox.policy.table import Table

# Keys that a workspace's own file may set without `sandbox trust`, because they only take away.
NARROWING: frozenset[str] = frozenset()


class AgentTables(Table):
    """The base of `Policy`: each field here is a top-level table of the config."""

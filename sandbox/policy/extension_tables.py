"""The config tables of the agent's extensions."""

from sandbox.policy.table import Table


class ExtensionTables(Table):
    """Each field here is a top-level table of the config."""

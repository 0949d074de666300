"""The `[audit]` table."""

from sandbox.policy.table import Table


class Audit(Table):
    pass

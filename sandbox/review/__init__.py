"""Review mode: a run writes to its own layer, and the workspace changes only when the user applies it.

`staged_workspace` sets up the layer, and `collect` turns it into the held changes that `store` keeps.
`classify` flags the risky ones, `overview` shows them, and `apply` writes them. `changes.Changes` is the
public API.
"""

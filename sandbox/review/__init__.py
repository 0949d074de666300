"""Review mode: a run writes to its own layer, and the workspace changes only when the user applies it.

`staged_workspace` sets up the layer, and `collect` turns it into the held changes that `store` keeps.
`classify` leaves out what is never applied, and `flags` marks what is risky. `writes` turns the rest into one list,
which `overview` shows and `apply` writes. `changes.Changes` is the public API.
"""

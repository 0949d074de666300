"""Held changes: a run writes to a layer of its own, and the workspace changes only when the user says so."""

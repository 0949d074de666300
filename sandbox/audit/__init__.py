"""Each run's audit log (its "record" in the CLI): writing, verifying, searching and forwarding it."""

"""Resource limits: the defaults, cgroups, and telling the user of a limit that was met."""

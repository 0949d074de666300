"""What a policy leaves to be found on the host when a run starts, such as a model's server or git's remotes."""

"""What a run sees of the host's files and environment, whatever the backend."""

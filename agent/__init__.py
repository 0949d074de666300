"""A thin agent loop whose every tool runs in a sandbox."""

"""Hooks, by Claude Code's protocol."""

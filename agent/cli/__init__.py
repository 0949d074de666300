"""The commands that need the agent, loaded on demand."""

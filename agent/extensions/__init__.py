"""Hooks, subagents, skills, the to-do list, custom tools and MCP servers."""

"""The Markdown files that instruct the agent: guides, rules, commands, skills and subagents."""

"""The built-in tools, in the order in which they are listed to the model."""

from ..core.environment import Environment
from ..core.tool import Tool
from . import files, jobs, patch, search, shell, web


def local_tools(*, for_client: bool = False) -> list[Tool]:
    """`for_client` is for `sandbox mcp`."""
    started = jobs.BackgroundJobs()
    editing: list[Tool] = [files.Edit(), files.Write(), patch.ApplyPatch()]
    running: list[Tool] = [
        shell.Bash(started, for_client=for_client),
        jobs.BashOutput(started),
        jobs.KillShell(started),
    ]
    return [search.Glob(), search.Grep(), files.Read(), *editing, *running]


def built_in_tools(env: Environment) -> list[Tool]:
    return [*local_tools(), web.WebFetch(), *([web.WebSearch()] if env.tavily_key else [])]

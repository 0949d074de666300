"""The built-in tools, in the order in which the model is told of them."""

from ..core.environment import Environment
from ..core.tool import Tool
from . import files, patch, search, shell, web


def local_tools() -> list[Tool]:
    jobs = shell.Jobs()
    editing: list[Tool] = [files.Edit(), files.Write(), patch.ApplyPatch()]
    running: list[Tool] = [shell.Bash(jobs), shell.BashOutput(jobs), shell.KillShell(jobs)]
    return [search.Glob(), search.Grep(), files.Read(), *editing, *running]


def built_in_tools(env: Environment) -> list[Tool]:
    return [*local_tools(), web.WebFetch(), *([web.WebSearch()] if env.tavily_key else [])]

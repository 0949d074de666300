"""The table of commands, each loaded on demand, and their parser."""

import inspect
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from sandbox.cli.parameters import Argument, Invocation, Option, declaration, with_signature
from sandbox.util.errors import SandboxError
from sandbox.util.paths import AGENT_PACKAGE
from sandbox.util.version import VERSION

_GROUPS = {
    "Run in a sandbox": {
        "exec": "Run a command in a sandbox.",
        "shell": "Open a shell in a sandbox.",
        "batch": "Run many tasks, each in its own sandbox.",
    },
    "Agent": {
        "run": "Have the agent carry out a task.",
        "chat": "Talk to the agent in the terminal.",
        "mcp": "Offer sandboxed tools to an MCP client.",
    },
    "Named sandboxes": {
        "up": "Start a sandbox in the background, or a stopped one again.",
        "ps": "List the named sandboxes.",
        "attach": "Show a detached job's terminal.",
        "update": "Change a sandbox's network rules and published ports.",
        "cp": "Copy files into or out of a sandbox.",
        "stop": "Stop a sandbox, and keep its policy, home and held changes.",
        "fork": "Start a copy of a sandbox that is under review.",
        "rm": "Remove a sandbox.",
    },
    "Held changes": {
        "diff": "Show a run's held changes.",
        "apply": "Apply a run's held changes to the workspace.",
        "discard": "Discard a run's held changes.",
    },
    "Policy and set-up": {
        "init": "Write a starter sandbox.toml.",
        "trust": "Trust this workspace's config, or another file.",
        "why": "Say whether a URL or a path is allowed, and by what.",
        "learn": "Print or write the config that would allow what a run asked for.",
        "profiles": "List the profiles, or print one.",
        "homes": "List, reset or prune kept homes.",
        "images": "List, pull, remove or prune unpacked images.",
        "doctor": "Test the isolation on this machine and explain any failure.",
        "help": "Show a command's options.",
    },
    "Records": {
        "runs": "List runs and their held changes.",
        "logs": "Search the records (audit logs) of runs.",
        "verify": "Verify a record's hash chain and signature.",
        "report": "Write the records as one HTML page.",
        "prune": "Remove old records.",
    },
}
COMMANDS = {
    name: (AGENT_PACKAGE if title == "Agent" else "sandbox", text)
    for title, group in _GROUPS.items()
    for name, text in group.items()
}


@cache
def load(name: str) -> Any:
    """Import a command's module and build its parser."""
    module = import_module(f"{COMMANDS[name][0]}.cli.{name}")
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(name, context_settings=getattr(module, "SETTINGS", None))(_for_typer(module.command))
    return typer.main.get_command(app)


def _for_typer(command: Callable[..., int]) -> Callable[..., int]:
    """The same command, with typer's own classes in place of those of `parameters.py`."""

    def annotation(parameter: inspect.Parameter) -> Any:
        kind, declared = declaration(parameter)
        if isinstance(declared, Option):
            make = typer.Argument if isinstance(declared, Argument) else typer.Option
            return Annotated[kind, make(*declared.flags, **declared.settings)]
        return typer.Context if kind is Invocation else parameter.annotation

    def wrapper(**values: Any) -> int:
        if context := values.pop("invocation", None):
            typed = {name for name in values if context.get_parameter_source(name).name == "COMMANDLINE"}
            return command(invocation=Invocation(context.obj, values, typed), **values)
        return command(**values)

    parameters = inspect.signature(command).parameters.values()
    return with_signature(
        wrapper, command, [each.replace(annotation=annotation(each)) for each in parameters]
    )


class _LazyGroup(TyperGroup):
    """Lists commands from the table alone, and imports the one that is asked for."""

    def __init__(self, **settings: Any) -> None:
        listed = [TyperCommand(name, short_help=text) for name, (_, text) in COMMANDS.items()]
        settings["commands"] = listed
        super().__init__(**settings)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, COMMANDS))
        for title, group in _GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), text) for name, text in group.items()])

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, _, rest = super().resolve_command(ctx, args)
        return name, load(name) if name else None, rest


def _show_version(requested: bool) -> None:
    if requested:
        print(f"sandbox {VERSION}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Run untrusted commands and agents in a sandbox, with allowlisted and recorded network access.

    Start with: sandbox exec --allow example.com -- curl https://example.com
    """


@cache
def commands() -> Any:
    app = typer.Typer(
        cls=_LazyGroup, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]}
    )
    app.callback()(_root)
    return typer.main.get_command(app)


def invoke(arguments: list[str], job_control: object) -> int:
    if arguments[0] == "run":
        from sandbox.cli import mistaken_run

        mistaken_run.notify(arguments[1:], load("exec").params)
    try:
        commands()._main_shell_completion({}, "sandbox")
        with commands().make_context("sandbox", arguments, obj=job_control) as context:
            return commands().invoke(context) or 0
    except typer.Exit as finished:
        return finished.exit_code
    except typer.Abort:
        raise KeyboardInterrupt from None
    except typer.TyperException as error:
        failed = getattr(error, "ctx", None)
        message = getattr(error, "format_message", error.__str__)()
        raise SandboxError(f"{message}\nsee: {failed.command_path if failed else 'sandbox'} --help") from None

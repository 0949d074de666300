"""`sandbox learn`: suggest network rules from a run's audit log."""

from pathlib import Path
from typing import Annotated

import tomlkit
from typer import Argument

from sandbox.audit import runs
from sandbox.audit.reader import Reader
from sandbox.cli.options import Workspace
from sandbox.policy.suggest import suggest_rules
from sandbox.util.names import complete_name
from sandbox.util.text import say


def command(
    run: Annotated[
        str,
        Argument(
            metavar="[RUN]",
            autocompletion=complete_name,
            help="A sandbox's name, a run id or prefix, or `last`.",
        ),
    ] = "last",
    workspace: Workspace = ".",
) -> None:
    """Print the smallest config that would allow what a run asked for. It applies nothing.

    The sandbox chose these hosts, so read them before you keep them.
    """
    run = runs.find(run, Path(workspace).expanduser().resolve())
    events = (event for event, _ in Reader(runs.log_path(run)).events() if event["type"] == "network")
    lists = {key: rules for key, rules in suggest_rules(events).items() if rules}
    if not lists:
        say(f"run {run} asked for nothing that a rule could allow")
        return
    table = {key: tomlkit.item(rules).multiline(len(rules) > 1) for key, rules in lists.items()}
    print(tomlkit.dumps({"network": table}), end="", flush=True)
    say("put the rules that you want into sandbox.toml, then run: sandbox trust")

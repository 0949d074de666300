"""`sandbox learn`: suggest network rules from a run's audit log."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import tomlkit
from typer import Argument, Option

from sandbox.audit import runs
from sandbox.audit.reader import Reader
from sandbox.cli.options import Workspace
from sandbox.filesystem.grants import real_workspace
from sandbox.policy import editing, trust
from sandbox.policy.files import parse_layer, read_small
from sandbox.policy.layers import WORKSPACE_FILE, combine, merged, user_layers
from sandbox.policy.rules import parse_rule
from sandbox.policy.suggest import suggest_rules
from sandbox.util.errors import PolicyError
from sandbox.util.files import open_folder
from sandbox.util.text import printable, say


def command(
    run: Annotated[
        str,
        Argument(
            metavar="[RUN]",
            autocompletion=runs.complete_run,
            help="A sandbox's name, a run id or prefix, or `last`.",
        ),
    ] = "last",
    workspace: Workspace = ".",
    write: Annotated[
        bool, Option("--write", help=f"Add the rules to {WORKSPACE_FILE}, for you to trust.")
    ] = False,
) -> None:
    """Print the smallest config that would allow what a run asked for. It allows nothing by itself.

    The sandbox chose these hosts, so read them before you keep them.
    """
    run = runs.find(run, Path(workspace).expanduser().resolve())
    events = (event for event, _ in Reader(runs.log_path(run)).events() if event["type"] == "network")
    lists = {key: rules for key, rules in suggest_rules(events).items() if rules}
    if not lists:
        say(f"run {run} asked for nothing that a rule could allow")
    elif write:
        _write(_workspace_for(run, real_workspace(workspace)) / WORKSPACE_FILE, lists)
    else:
        table = {key: tomlkit.item(rules).multiline(len(rules) > 1) for key, rules in lists.items()}
        print(tomlkit.dumps({"network": table}), end="", flush=True)
        there = f" -C {shlex.quote(workspace)}" * (workspace != ".")
        say(
            f"to add these to {WORKSPACE_FILE}: sandbox learn --write{there} {run}\nthen run: sandbox trust{there}"
        )


def _workspace_for(run: str, folder: Path) -> Path:
    """The run's own if the user is in it, as a file in a subfolder would not count for a run with --project."""
    its_own = runs.start_event(run).get("workspace")
    return next((each for each in folder.parents if str(each) == its_own), folder)


def _write(path: Path, lists: Mapping[str, list[str]]) -> None:
    """Nothing is trusted here. The sandbox chose the hosts, and may have written the rest of the file."""
    # Symlink attack: a clone or a run links the file to the user's own config, which needs no trust.
    if path.is_symlink():
        raise PolicyError(f"{path} is a symlink, so it was left as it is; `sandbox learn` prints the rules")
    content = read_small(path) if path.exists() else b""
    layer = parse_layer(path, content)
    known = {key: list(map(parse_rule, layer.tables.get("network", {}).get(key, ()))) for key in lists}
    new = {
        key: [rule for rule in rules if not any(each.covers(parse_rule(rule)) for each in known[key])]
        for key, rules in lists.items()
    }
    if not any(new.values()):
        say(f"{path} has these rules already")
        return
    edited = editing.extended(path, content, "network", new)
    combine([parse_layer(path, edited)])  # A tunnel may be at odds with a secret or a path rule.
    _overwrite(path, edited)
    for key, rules in new.items():
        print(*(printable(f"{key} {rule}") for rule in rules), sep="\n", end="\n" * bool(rules), flush=True)
    say(
        f"added to {path}\nthe sandbox chose these, so read them; to accept them: {trust.command(path.parent)}"
    )
    if not trust.is_trusted(path, content) and (others := trust.widenings(layer, merged(user_layers()))):
        say("\n  ".join(("that would also accept the rest of the file, which is not trusted:", *others)))


def _overwrite(path: Path, content: bytes) -> None:
    """In place, since a rename would detach the mount that keeps the file from a running sandbox.

    It only grows, so nothing is cut off first. A link that a sandbox swaps in is not followed.
    """
    folder, flags = open_folder(str(path.parent)), os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        with open(os.open(path.name, flags, 0o666, dir_fd=folder), "wb") as file:
            if os.fstat(file.fileno()).st_nlink > 1:
                raise PolicyError(
                    f"{path} has another name, so it was left as it is; `sandbox learn` prints the rules"
                )
            file.write(content)
            file.truncate()
    except OSError as error:
        raise PolicyError(f"cannot write {path}: {error.strerror}") from None
    finally:
        os.close(folder)

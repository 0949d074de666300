"""`sandbox ps`: list the named sandboxes."""

from typing import Annotated, Any

from typer import Option

from sandbox.audit import tables
from sandbox.policy.updates import KEYS
from sandbox.runtime.named import NamedSandbox
from sandbox.util import names
from sandbox.util.errors import SandboxError
from sandbox.util.text import say

_COLUMNS = ("name", "state", "run", "workspace")


def command(as_json: Annotated[bool, Option("--json", help="One JSON object a line.")] = False) -> None:
    """List the named sandboxes: whether each is running or stopped, its latest run and its workspace."""
    rows = [_row(named) for named in map(NamedSandbox, names.existing())]
    if as_json:
        tables.print_json(rows)
    elif rows:
        tables.print_aligned(_COLUMNS, lambda: [[row[key] or "-" for key in _COLUMNS] for row in rows])
    else:
        say("there are no named sandboxes; to start one: sandbox up NAME")


def _row(named: NamedSandbox) -> dict[str, Any]:
    is_running = named.is_running()
    row = {
        "name": named.name,
        "state": "running" if is_running else "stopped",
        "run": names.run_of(named.name),
        "workspace": None,
        "pid": named.owner_pid() if is_running else None,
        "error": None,
        "network": None,
    }
    try:
        state = named.load()
    except SandboxError as error:
        say(str(error))
        return row | {"error": str(error)}
    return row | {
        "name": state.name,
        "workspace": state.workspace,
        "error": state.failure,
        "network": {key: list(state.saved.settings.get(("network", key), ())) for key in KEYS},
    }

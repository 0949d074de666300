"""The launcher's hold on a record: it opens the run, and closes it."""

import os
import pwd
from collections.abc import Iterable
from pathlib import Path

import sandbox
from sandbox import places
from sandbox.audit import runs
from sandbox.audit.record import Record, RecordError
from sandbox.policy.models import Policy


class Journal:
    def __init__(self, run: str, policy: Policy, workspace: Path, secrets: Iterable[str]) -> None:
        self._policy, self._workspace = policy, workspace
        try:
            places.make_private(runs.folder())
            runs.remember_last(workspace, run)
        except OSError as error:
            raise RecordError(
                f"cannot keep a record in {places.state()}: {error.strerror}\n"
                "nothing runs without one; XDG_STATE_HOME names another place"
            ) from None
        self.record = Record(runs.record_path(run), create=True, secrets=secrets)

    def start(self, command: Iterable[str], backend: str) -> None:
        self.record.write(
            "start",
            user=_user(),
            machine=os.uname().nodename,
            workspace=str(self._workspace),
            command=list(command),
            backend=backend,
            policy=_without_values(self._policy.model_dump(mode="json")),
            version=sandbox.__version__,
        )

    def end(self, **outcome: object) -> None:
        try:
            self.record.write("end", **outcome)
        finally:
            self.record.close()


def _user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def _without_values(value: object, key: str = "") -> object:
    """Variables and headers often hold tokens, so only their names are recorded."""
    if not isinstance(value, dict):
        return value
    if key in ("set", "headers") or (key == "env" and not isinstance(value.get("set"), dict)):
        return dict.fromkeys(value, "[not recorded]")
    return {name: _without_values(item, name) for name, item in value.items()}

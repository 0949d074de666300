"""The launcher's hold on the process that forwards a record to its collectors."""

import json
import os
import select
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from sandbox.audit.writer import AuditLogError
from sandbox.policy.audit_table import Collector
from sandbox.util.text import say

# How long the end of a run waits for the last events to go. The forwarder then carries on alone.
_GRACE = 0.5
# Our package is found, and its parent leaves the search path again: that may be a workspace.
_START = (
    "import sys; sys.path.append(sys.argv[1]); import sandbox; sys.path.pop();"
    "from sandbox.audit.forwarder import main; main()"
)


class ForwarderProcess:
    def __init__(self, record: Path, mark: Path, collectors: Iterable[Collector]) -> None:
        job = {
            "record": str(record),
            "mark": str(mark),
            "collectors": [each.model_dump() for each in collectors],
        }
        try:
            # Credentials go by pipe, and no variable of the user's can bend a required collector's
            # traffic or trust. In a session of its own, it outlives a Ctrl-C or a kill of our group.
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _START, str(Path(__file__).parents[2])],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={},
                start_new_session=True,
            )
            assert self._process.stdin
            with self._process.stdin as pipe:
                pipe.write(json.dumps(job).encode())
        except OSError as error:
            raise AuditLogError(f"cannot start forwarding the record: {error.strerror}") from None

    def finish(self) -> None:
        """Pass on what the forwarder has to say. It says "ok" when everything has been delivered."""
        with self._process as process:  # What we started has long since handed over to its child.
            assert process.stdout
            poller = select.poll()
            poller.register(process.stdout, select.POLLIN)
            if not poller.poll(_GRACE * 1000):
                return
            news = os.read(process.stdout.fileno(), 1 << 16).decode(errors="replace").splitlines()
        for line in news or ["the process that forwards it has died"]:
            if line != "ok":
                say(f"warning: the record may not have been forwarded in full: {line}")

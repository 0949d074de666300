"""The forwarder: a process that follows one audit log and sends each line to its collectors.

The file is the queue, so a slow collector delays only its own thread and costs no memory.
It runs without site-packages: only the standard library can be imported here.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from sandbox.audit import collectors, run_state

# After the run ends, give up when nothing has been delivered for this long, or at the latest after the maximum.
_IDLE_TIMEOUT_SECONDS = 10.0
_MAX_DRAIN_SECONDS = 120.0
_CLEANUP_WAIT_SECONDS = 2.0
# Less than the launcher waits for the status report.
_REPORT_TIMEOUT_SECONDS = 0.4
_POLL_SECONDS = 0.02
_BATCH_BYTES = 1 << 18


class _Sender(threading.Thread):
    """Sends the log to one collector, and retries until each batch is delivered or rejected."""

    def __init__(self, log_path: str, settings: Mapping[str, Any], run_ended: threading.Event) -> None:
        super().__init__(daemon=True)
        self._log_path, self._settings, self._run_ended = log_path, settings, run_ended
        self.name = collectors.redact_url(settings["url"])
        self.last_progress = 0.0
        self.retryable_error = ""
        self.permanent_error = ""

    def run(self) -> None:
        try:
            with open(self._log_path, "rb", buffering=0) as file:
                self._follow(file)
        except Exception as error:
            self.permanent_error = str(error)

    @property
    def is_sending(self) -> bool:
        return self.is_alive() and not self.retryable_error

    def _follow(self, file: BinaryIO) -> None:
        client = collectors.create_client(**self._settings)
        offset, size, delay = 0, _BATCH_BYTES, _POLL_SECONDS
        while True:
            final_read = self._run_ended.is_set()
            # A partial line is read again from its start, since a writer may truncate it.
            block = os.pread(file.fileno(), size, offset)
            *lines, partial_line = block.split(b"\n")
            if lines:
                self._deliver(client, lines)
                offset, size, delay = offset + len(block) - len(partial_line), _BATCH_BYTES, _POLL_SECONDS
            elif len(block) == size:
                size *= 4
            elif final_read:
                client.close()
                return
            else:
                self._run_ended.wait(delay := min(delay * 2, 0.25))

    def _deliver(self, client: collectors.CollectorClient, lines: list[bytes]) -> None:
        backoff = 0.1
        while True:
            try:
                client.send(lines)
                self.retryable_error = ""
                break
            except collectors.RejectedError as error:
                self.permanent_error = str(error)
                break
            except OSError as error:
                self.retryable_error = error.strerror or str(error)
                client.close()
                time.sleep(backoff := min(backoff * 2, 2))
        self.last_progress = time.monotonic()


def main() -> None:
    """Read the settings from stdin, forward until the run ends, report on stdout, then send what is left."""
    # Detach, so that the launcher has no child to wait for however long delivery takes.
    if os.fork():
        os._exit(0)
    config = json.load(sys.stdin)
    run_ended = threading.Event()
    senders = [_Sender(config["log"], settings, run_ended) for settings in config["collectors"]]
    for sender in senders:
        sender.start()
    run_state.wait_until_ended(Path(config["marker"]))
    if os.path.exists(config["marker"]):
        # The log was not signed, so the launcher was killed. The cleanup watchdog may still add events.
        time.sleep(_CLEANUP_WAIT_SECONDS)
    run_ended.set()
    ended_at = time.monotonic()
    while (
        any(sender.is_sending for sender in senders) and time.monotonic() < ended_at + _REPORT_TIMEOUT_SECONDS
    ):
        time.sleep(0.002)
    problems = [
        f"{sender.name}: {error}"
        for sender in senders
        if (error := sender.permanent_error or sender.retryable_error)
    ]
    problems += [f"{sender.name}: it is slow" for sender in senders if sender.is_sending]
    with suppress(OSError):
        os.write(1, "\n".join(problems or ["ok"]).encode(errors="replace"))
    while time.monotonic() < ended_at + _MAX_DRAIN_SECONDS and any(
        sender.is_alive() and time.monotonic() < max(ended_at, sender.last_progress) + _IDLE_TIMEOUT_SECONDS
        for sender in senders
    ):
        time.sleep(_POLL_SECONDS)
    os._exit(0)

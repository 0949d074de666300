"""A process that follows one record and sends each line to its collectors.

The file is the queue: a slow collector holds up nothing but its own thread, and costs no memory.
Only the standard library can be imported here.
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

# Once the run is over, it gives up after this long with nothing delivered, and in any case after LONGEST.
TIMEOUT_SECONDS = 10.0
LONGEST = 120.0
_AFTERMATH = 2.0
_PAUSE = 0.02
_BATCH = 1 << 18


class _Follower(threading.Thread):
    def __init__(self, record: str, settings: Mapping[str, Any], over: threading.Event) -> None:
        super().__init__(daemon=True)
        self._record, self._settings, self._over = record, settings, over
        self.name = collectors.public_name(settings["url"])
        self.progress = 0.0
        self.trouble = ""
        self.lost = ""

    def run(self) -> None:
        try:
            with open(self._record, "rb", buffering=0) as file:
                self._follow(file)
        except Exception as error:
            self.lost = str(error)

    def _follow(self, file: BinaryIO) -> None:
        collector = collectors.choose(**self._settings)
        offset, size, pause = 0, _BATCH, _PAUSE
        while True:
            last_look = self._over.is_set()
            # Half a line is read again from its start, since a writer may take it back.
            block = os.pread(file.fileno(), size, offset)
            *lines, rest = block.split(b"\n")
            if lines:
                self._deliver(collector, lines)
                offset, size, pause = offset + len(block) - len(rest), _BATCH, _PAUSE
            elif len(block) == size:
                size *= 4
            elif last_look:
                collector.close()
                return
            else:
                self._over.wait(pause := min(pause * 2, 0.25))

    def _deliver(self, collector: collectors.CollectorClient, lines: list[bytes]) -> None:
        pause = 0.1
        while True:
            try:
                collector.send(lines)
                self.trouble = ""
                break
            except collectors.RejectedError as error:
                self.lost = str(error)
                break
            except OSError as error:
                self.trouble = error.strerror or str(error)
                collector.close()
                time.sleep(pause := min(pause * 2, 2))
        self.progress = time.monotonic()


def main() -> None:
    if os.fork():  # The launcher then has no child to wait for, however long delivery takes.
        os._exit(0)
    job = json.load(sys.stdin)
    over = threading.Event()
    followers = [_Follower(job["record"], settings, over) for settings in job["collectors"]]
    for follower in followers:
        follower.start()
    run_state.wait_for(Path(job["mark"]))
    if os.path.exists(
        job["mark"]
    ):  # The launcher was killed, and the tidying up after it goes on record too.
        time.sleep(_AFTERMATH)
    over.set()
    ended = time.monotonic()
    while any(each.is_alive() and not each.trouble for each in followers) and time.monotonic() < ended + 0.4:
        time.sleep(0.002)
    news = [f"{each.name}: {each.lost or each.trouble}" for each in followers if each.lost or each.trouble]
    news += [f"{each.name}: it is slow" for each in followers if each.is_alive() and not each.trouble]
    with suppress(OSError):
        os.write(1, "\n".join(news or ["ok"]).encode(errors="replace"))
    while time.monotonic() < ended + LONGEST and any(
        each.is_alive() and time.monotonic() < max(ended, each.progress) + TIMEOUT_SECONDS
        for each in followers
    ):
        time.sleep(_PAUSE)
    os._exit(0)

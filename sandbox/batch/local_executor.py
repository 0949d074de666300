"""Workers on this machine. Each is a thread, which spends its time waiting for a sandbox."""

import queue
import threading
from collections.abc import Iterator
from pathlib import Path

from sandbox.batch.progress import Outcome
from sandbox.batch.tasks import Task
from sandbox.batch.worker import carry_out, failure
from sandbox.policy.models import Policy


def run(tasks: Iterator[Task], policy: Policy, root: Path, width: int) -> Iterator[tuple[Task, Outcome]]:
    """On Ctrl-C the threads are left behind, and their sandboxes are closed as the process ends."""
    results = queue.SimpleQueue[tuple[Task, Outcome]]()

    def work(task: Task) -> None:
        try:
            results.put((task, carry_out(task, task.policy(root, policy), task.folder(root, policy))))
        except Exception as error:
            results.put((task, failure(task, str(error) or repr(error))))

    running = 0
    for task in tasks:
        if running == width:
            yield results.get()
            running -= 1
        threading.Thread(target=work, args=(task,), daemon=True).start()
        running += 1
    for _ in range(running):
        yield results.get()

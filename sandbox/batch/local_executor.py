"""Run a batch on this machine, with one thread waiting for each running task's sandbox."""

import queue
import threading
from collections.abc import Iterator

from sandbox.batch.planner import Planner
from sandbox.batch.progress import TaskResult
from sandbox.batch.tasks import Task
from sandbox.batch.worker import error_result, run_task


def run(tasks: Iterator[Task], planner: Planner, concurrency: int) -> Iterator[tuple[Task, TaskResult]]:
    """Yield each task with its result as it finishes.

    On Ctrl-C the threads are abandoned, and their sandboxes are closed when the process exits.
    """
    results = queue.SimpleQueue[tuple[Task, TaskResult]]()

    def work(task: Task) -> None:
        try:
            results.put((task, run_task(planner.plan(task))))
        except Exception as error:
            results.put((task, error_result(task, str(error) or repr(error))))

    running = 0
    for task in tasks:
        if running == concurrency:
            yield results.get()
            running -= 1
        threading.Thread(target=work, args=(task,), daemon=True).start()
        running += 1
    for _ in range(running):
        yield results.get()

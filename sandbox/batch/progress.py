"""Keep a batch's progress in SQLite, so that it can resume after a kill and its memory use stays flat."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sandbox.batch import tasks
from sandbox.batch.images import PermittedImages
from sandbox.batch.tasks import Task
from sandbox.policy.models import Policy
from sandbox.util import paths
from sandbox.util.errors import PolicyError, SandboxError

VERSION = 1
_MAX_PROBLEMS_SHOWN = 20
_OPEN = "task = ? AND lost_run IS NULL"
TaskResult = dict[str, Any]


class Progress:
    """A batch's tasks and saved results. Opening it validates every line and locks the batch.

    A batch is identified by its file, workspace and policy, and a task by its content: an edited line is new.
    Labels count for neither.
    """

    def __init__(
        self,
        file: Path,
        root: Path,
        policy: Policy,
        *,
        restart: bool,
        cwd: Path | None = None,
        images: Sequence[str] = (),
    ) -> None:
        """`images` are globs for those that a line may name. They change no result, so they may differ on resuming."""
        self._images = PermittedImages(policy.image, images, root)
        self._cwd = cwd or root
        # `optional` changes no result, and would rename a batch of an earlier release whose config has secrets.
        tables = policy.model_dump(mode="json", exclude_defaults=True, exclude={"optional"})
        if tables.get("audit", {}).pop("labels", None) and not tables["audit"]:
            del tables["audit"]
        policy_json = json.dumps(tables, sort_keys=True)
        name = hashlib.sha256(ascii((str(file.resolve()), str(self._cwd), policy_json)).encode()).hexdigest()[
            :32
        ]
        path = paths.make_private(paths.state() / "batches") / f"{name}.sqlite"
        self._db = db = sqlite3.connect(path, timeout=0, isolation_level=None)
        try:
            db.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL"
            )
            if db.execute("PRAGMA user_version").fetchone()[0] > VERSION:
                raise SandboxError(f"{path} was written by a newer release: upgrade it")
            db.executescript(f"""PRAGMA user_version = {VERSION};
                CREATE TABLE IF NOT EXISTS done (task TEXT PRIMARY KEY, result TEXT NOT NULL);
                CREATE TABLE IF NOT EXISTS attempts (task TEXT NOT NULL, lost_run TEXT);
                CREATE INDEX IF NOT EXISTS attempts_by_task ON attempts (task);
                CREATE TEMP TABLE listed (line INTEGER PRIMARY KEY, id TEXT UNIQUE, task TEXT, labels TEXT)""")
        except sqlite3.Error as error:
            busy = error.sqlite_errorcode == sqlite3.SQLITE_BUSY
            raise SandboxError(
                "this batch is already running" if busy else f"cannot use {path}: {error}"
            ) from None
        self._load(file, root, policy)
        if restart:
            db.executescript("DELETE FROM done; DELETE FROM attempts WHERE lost_run NOT NULL")
        self.total: int = db.execute("SELECT count(*) FROM listed").fetchone()[0]

    @property
    def left(self) -> int:
        query = "SELECT count(*) FROM listed WHERE task NOT IN (SELECT task FROM done)"
        return int(self._db.execute(query).fetchone()[0])

    def finished(self) -> Iterator[TaskResult]:
        rows = self._db.execute("SELECT result FROM listed JOIN done USING (task) ORDER BY line")
        return (json.loads(result) for (result,) in rows)

    def unfinished(self) -> Iterator[Task]:
        query = "SELECT line, task, labels FROM listed WHERE line > ? AND task NOT IN (SELECT task FROM done)"
        row: tuple[int, str, str] | None = (0, "", "")
        while row and (row := self._db.execute(f"{query} ORDER BY line LIMIT 1", row[:1]).fetchone()):
            yield _task_of(*row[1:])

    def finish(self, task: Task, result: TaskResult) -> None:
        saved = json.dumps(self.with_losses(task, result))
        self._save("INSERT INTO done VALUES (?, ?)", _task_key(task), saved)
        self.end_attempt(task)

    def begin_attempt(self, task: Task) -> None:
        """Call this before a task goes to a cluster, where it would leave no trace here if the batch were killed."""
        self._save("INSERT INTO attempts VALUES (?, NULL)", _task_key(task))

    def end_attempt(self, task: Task, lost_run: str | None = None) -> None:
        if lost_run:
            self._save(f"UPDATE attempts SET lost_run = ? WHERE {_OPEN}", lost_run, _task_key(task))
        else:
            self._save(f"DELETE FROM attempts WHERE {_OPEN}", _task_key(task))

    def open_attempts(self) -> list[Task]:
        query = """SELECT task, coalesce(labels, '{}') FROM attempts LEFT JOIN listed USING (task)
            WHERE lost_run IS NULL AND task NOT IN (SELECT task FROM done)"""
        return [_task_of(*row) for row in self._db.execute(query)]

    def with_losses(self, task: Task, result: TaskResult) -> TaskResult:
        query = "SELECT lost_run FROM attempts WHERE task = ? AND lost_run NOT NULL ORDER BY rowid"
        lost = [run for (run,) in self._db.execute(query, (_task_key(task),))]
        return result | {"lost": lost} if lost else result

    def close(self) -> None:
        self._db.close()

    def _save(self, statement: str, *values: str) -> None:
        try:
            self._db.execute(statement, values)
        except sqlite3.Error as error:
            raise SandboxError(f"cannot save the batch's progress: {error}") from None

    def _load(self, file: Path, root: Path, policy: Policy) -> None:
        problems = []
        for number, task in tasks.read(file):
            try:
                if isinstance(task, str):
                    raise PolicyError(task)
                task = task.started_in(self._cwd, root)
                # Called only for their checks, which raise PolicyError.
                task.resolve_workspace(root, policy)
                if task.image:
                    self._images.check(task.image)
                task.narrow_policy(root, policy)
                self._db.execute(
                    "INSERT INTO listed VALUES (?, ?, ?, ?)",
                    (number, str(task.id), _task_key(task), json.dumps(task.labels)),
                )
            except sqlite3.IntegrityError:
                problems.append(f"line {number}: an earlier line has the same id")
            except ValueError as error:
                problems.append(f"line {number}: {error}")
            if len(problems) >= _MAX_PROBLEMS_SHOWN:
                break
        if problems:
            raise PolicyError("\n".join([f"nothing was run, as {file} has bad lines:", *problems]))


def _task_of(key: str, labels: str) -> Task:
    return Task.model_validate_json(key).model_copy(update={"labels": json.loads(labels)})


def _task_key(task: Task) -> str:
    return task.model_dump_json(exclude_defaults=True, exclude={"labels"})

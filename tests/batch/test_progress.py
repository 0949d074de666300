import os
import sqlite3
import stat
from contextlib import closing

import pytest
from support.env import put

from sandbox.batch.progress import Progress
from sandbox.policy.models import Policy
from sandbox.util import paths
from sandbox.util.errors import SandboxError


@pytest.fixture
def open_batch(env):
    file = put(env.root / "tasks.jsonl", '{"id": 1, "command": ["true"]}\n')
    return lambda **tables: closing(Progress(file, env.work, Policy(**tables), restart=False))


def test_a_result_is_reused_only_under_the_same_policy(open_batch):
    with open_batch() as progress:
        progress.finish(next(progress.unfinished()), {"id": 1})
    with open_batch() as progress:
        assert (list(progress.finished()), list(progress.unfinished())) == ([{"id": 1}], [])
    with open_batch(filesystem={"read_only": True}) as progress:
        assert (list(progress.finished()), len(list(progress.unfinished()))) == ([], 1)


def test_a_batch_cannot_run_twice_at_once(open_batch):
    with open_batch(), pytest.raises(SandboxError, match="already running"):
        open_batch()
    with open_batch():
        pass


def test_saved_results_are_private(env, open_batch):
    env.cleanup.callback(os.umask, os.umask(0))
    paths.make_private(env.state)
    with open_batch():
        assert stat.S_IMODE((env.state / "batches").stat().st_mode) == 0o700


def test_progress_in_a_newer_format_is_refused(env, open_batch):
    with open_batch():
        [path] = env.state.glob("batches/*.sqlite")
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(SandboxError, match="newer release"):
        open_batch()


def test_a_batch_goes_on_although_its_secrets_have_become_optional(open_batch):
    secrets = {"TOKEN": ["example.com"]}
    with open_batch(secrets=secrets) as progress:
        progress.finish(next(progress.unfinished()), {"id": 1})
    with open_batch(secrets=secrets, optional=["TOKEN"]) as progress:
        assert list(progress.unfinished()) == []

"""A cached listing must never hide a new sensitive name."""

import json
import os
import time
from types import SimpleNamespace

import pytest
from support.env import put

from sandbox.filesystem.scan import Scanner
from sandbox.util import paths

SECOND = 10**9


@pytest.mark.parametrize(
    ("ctime", "age", "change", "found"),
    [
        (SECOND + 1, SECOND, {}, False),
        (SECOND + 1, SECOND, {"st_ctime_ns": SECOND + 2}, True),
        (SECOND + 1, SECOND, {"st_ino": 2}, True),
        (SECOND + 1, SECOND // 100, {}, True),
        (SECOND, SECOND, {}, True),
    ],
    ids=["cached", "new_ctime", "new_inode", "same_tick", "coarse_clock"],
)
def test_a_listing_is_reused_only_if_the_folder_cannot_have_changed(
    env, monkeypatch, ctime, age, change, found
):
    status = {"st_mode": env.work.stat().st_mode, "st_ctime_ns": ctime, "st_ino": 1}
    scanner = Scanner(str(env.work))
    with monkeypatch.context() as patch:
        patch.setattr(os, "lstat", lambda _: SimpleNamespace(**status))
        patch.setattr(time, "time_ns", lambda: ctime + age)
        scanner.scan()
        put(env.work / ".envrc", "")
        status |= change
        matches = scanner.scan().matches
    assert matches == [f"{env.work}/.envrc"] * found


def test_a_cache_made_for_other_names_is_ignored(env, monkeypatch):
    put(env.work / ".envrc", "")
    monkeypatch.setattr("sandbox.filesystem.scan._MIN_ENTRIES_TO_CACHE", 0)
    monkeypatch.setattr("sandbox.filesystem.scan.is_cacheable", lambda *_: True)
    Scanner(str(env.work)).scan()
    cache = paths.workspace_state(env.work) / "survey.json"
    version, listings = json.loads(cache.read_text())
    listings[str(env.work)][2] = []
    for stored_version, expected in ((version, []), ("older", [f"{env.work}/.envrc"])):
        put(cache, json.dumps([stored_version, listings]))
        assert Scanner(str(env.work)).scan().matches == expected

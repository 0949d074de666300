import os

from support.env import put, wait_for

from sandbox.filesystem.listings import Listings


def test_a_stored_listing_is_used_until_its_folder_changes(env, monkeypatch):
    folder = str(env.work)
    for number in range(2001):
        (env.work / str(number)).touch()
    wait_for(lambda: Listings(folder, stored=False).of(folder)[0])
    first = Listings(folder, stored=True)
    names = first.of(folder)[2]
    first.store()
    with monkeypatch.context() as patch:
        patch.delattr(os, "scandir")
        assert Listings(folder, stored=True).of(folder)[2] == names
    put(env.work / ".env", "")
    assert ".env" in Listings(folder, stored=True).of(folder)[2]

import json
from unittest.mock import patch

import pytest
from review.helpers import BLOB, FILE, copy_layer, from_archive
from support.env import ok, put, wait_for

from sandbox import Changes, SandboxError
from sandbox.review.entries import Change, Entry
from sandbox.review.size import held_size
from sandbox.review.store import BusyError, ChangeStore, Layers, Manifest


def test_a_run_id_cannot_name_another_folder(env):
    assert ChangeStore("0a-b").folder == env.state / "held/0a-b"
    for run in ("", "..", "../runs", "/tmp", "a/b", "a\0", "é"):
        with pytest.raises(SandboxError, match="is not the id of a run"):
            ChangeStore(run)


def test_the_manifest_keeps_its_stored_format(env):
    entry = Entry(kind="file", mode=1, size=2, value="digest", blob=BLOB, written=3)
    change = Change(path="/w/a", before=None, after=entry, contested=True, stage="applied")
    layers = Layers(started=4, overlays=["/w"], excluded=["/w/.env"], originals={"/w/index": entry})
    store, manifest = (
        ChangeStore("abc"),
        Manifest(["/w"], [change], layers, ["/bin"], [change], {"/w": ["a", "b"]}),
    )
    store.folder.mkdir(parents=True)
    store.save(manifest)
    stored = ["file", 1, 2, "digest", BLOB, 3]
    assert store.load() == manifest
    assert json.loads((store.folder / "held.json").read_text()) == {
        "v": 2,
        "roots": ["/w"],
        "changes": [["/w/a", None, stored, True, "applied"]],
        "layers": [4, ["/w"], ["/w/.env"], {"/w/index": stored}],
        "heads": {"/w": ["a", "b"]},
        "protect": [],
        "search_path": ["/bin"],
        "conflicted": [["/w/a", None, stored, True, "applied"]],
    }


@pytest.mark.parametrize(
    ("new", "message"), [('"v": 3', "newer version"), ('"v": ', "is damaged")], ids=["newer", "damaged"]
)
def test_an_unreadable_manifest_is_refused_but_still_counts_as_held(env, new, message):
    changes = from_archive(env, [Change("a", None, FILE)])
    assert changes and held_size("abc") == 3
    manifest = env.state / "held/abc/held.json"
    manifest.write_text(manifest.read_text().replace('"v": 2', new))
    with pytest.raises(SandboxError, match=message):
        changes.apply()
    assert held_size("abc")


def test_a_save_that_fails_leaves_the_old_manifest(env):
    changes = from_archive(env, [Change("a", None, FILE)])
    with patch("os.fsync", side_effect=OSError), pytest.raises(OSError):
        ChangeStore("abc").save(Manifest([]))
    assert changes.apply().paths == ("a",)


def test_a_discard_that_is_interrupted_leaves_nothing_to_apply(env):
    changes = from_archive(env, [Change("a", None, FILE)])
    with patch("sandbox.review.store.remove_tree", side_effect=OSError), pytest.raises(SandboxError):
        changes.discard()
    assert not changes


def test_the_changes_of_a_live_run_can_be_read_but_not_applied_or_discarded(env):
    with copy_layer(env.work, "abc") as layer:
        put(layer / "a", "new")
        changes = Changes("abc")
        for operation in (changes.apply, changes.discard):
            with pytest.raises(BusyError):
                operation()
        assert "+new" in changes.diff()
    assert changes.apply().paths == ("a",)


def test_held_changes_survive_a_kill_and_go_only_when_discarded(review_env):
    process = review_env.start("echo kept > a; echo; read _")
    run, launcher = review_env.events()[0]["run"], review_env.launcher()
    launcher.kill()
    process.wait()
    wait_for(lambda: "5 B" in ok(review_env.cli("runs")))
    ok(review_env.cli("prune", "--older-than", "0s"))
    assert "+kept" in ok(review_env.cli("diff", run))
    wait_for(lambda: review_env.cli("discard", run).returncode == 0)
    assert not list(review_env.state.glob("held/*")) and not list(review_env.work.iterdir())

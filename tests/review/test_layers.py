import pytest
from review.helpers import beside, copy_layer
from support.trees import snapshot

from sandbox import Changes, Policy, Sandbox, SandboxError
from sandbox.review import baseline


def test_a_folder_that_the_user_moves_in_during_a_run_survives(review_env):
    review_env.host("mkdir build ../results; echo old > build/old; echo precious > ../results/data")
    changes = beside(review_env, "rm -r build; mkdir build; echo new > build/new", "mv ../results build")
    changes.apply(overwrite=True)
    assert sorted(snapshot(review_env.work)) == ["build", "build/new", "build/results", "build/results/data"]


@pytest.mark.parametrize("listed", [0, 3], ids=["nothing", "the-top"])
@pytest.mark.parametrize(
    "move", ["mv ../results build", "mv build ..; mv ../results build"], ids=["in", "swap"]
)
def test_a_folder_moved_in_is_a_conflict_where_the_baseline_has_not_reached(env, monkeypatch, listed, move):
    monkeypatch.setattr(baseline, "_ENTRIES_BEFORE_LAUNCH", listed)
    monkeypatch.setattr(baseline, "_DELAY_SECONDS", 60)
    env.host(
        "mkdir -p build/sub other ../results/sub; touch build/sub/a other/a; echo precious > ../results/sub/a"
    )
    with Sandbox(Policy(filesystem={"review": True}), env.work) as box:
        box.run(["sh", "-c", "rm -r build other"])
        env.host(move)
    conflicts = [conflict["path"] for conflict in box.changes.summary()["conflicts"]]
    assert env.host("grep -rl precious build").strip() in conflicts and "other/a" not in conflicts


def test_the_baseline_leaves_out_what_changed_before_it_was_listed(tmp_path):
    for name in ("w/kept", "w/changed/below"):
        (tmp_path / name).mkdir(parents=True)
    started = max(path.stat().st_ctime_ns for path in tmp_path.rglob("*")) + 1
    while (tmp_path / "w/changed").stat().st_ctime_ns < started:
        (tmp_path / "w/changed").touch()
    with baseline.BaselineWriter(f"{tmp_path}/w", f"{tmp_path}/list", started):
        reader = baseline.BaselineReader(f"{tmp_path}/list")
    assert [reader.names(f"{tmp_path}/w/{name}") for name in ("kept", "changed", "changed/below")] == [
        {},
        None,
        None,
    ]


def test_an_edit_during_a_run_is_a_conflict_where_the_baseline_has_not_reached(env, monkeypatch):
    monkeypatch.setattr(baseline, "_ENTRIES_BEFORE_LAUNCH", 0)
    monkeypatch.setattr(baseline, "_DELAY_SECONDS", 60)
    env.host("echo old | tee a b")
    with Sandbox(Policy(filesystem={"review": True}), env.work) as box:
        box.run(["sh", "-c", "echo new | tee a b"])
        env.host("echo mine > a")
    assert [conflict["path"] for conflict in box.changes.summary()["conflicts"]] == ["a"]


def test_a_mode_that_the_user_gives_a_folder_during_a_run_stays(review_env):
    review_env.host("mkdir sub")
    beside(review_env, "touch sub/a", "chmod 700 sub").apply()
    assert snapshot(review_env.work)["sub"][0] == "drwx------"


def test_a_run_is_marked_while_it_may_still_change(env):
    with copy_layer(env.work, "abc") as layer:
        (layer / "a").touch()
        assert "still going" in Changes("abc").diff()
        with pytest.raises(SandboxError, match="still going"):
            Changes("abc").apply()
    assert "still going" not in Changes("abc").diff()

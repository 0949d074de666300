"""The stored list of tainted folders: what gets onto it, and what happens when it is damaged or missing."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.env import ok, put, sandbox_writing, wait_for

from sandbox import SandboxError
from sandbox.policy import taint_store
from sandbox.policy.taint import Taint


def tainted(env, *names):
    return [name for name in names if Taint().past_roots(f"{env.home}/{name}")]


def test_each_writable_folder_and_file_is_tainted_and_nothing_else(env):
    env.host("mkdir ../out ../data; touch ../file")
    ok(env.run("true", flags=["--dry-run"]))
    assert not (env.state / "taint").exists()
    ok(env.run("true", flags=["--read-only"]))
    assert tainted(env, "project") == []
    ok(env.run("true", flags=["--write", "~/out", "--write", "~/file", "--read", "~/data", "--keep-home"]))
    assert tainted(env, "project/a", "project-b", "out", "file", "data", ".ssh") == [
        "project/a",
        "out",
        "file",
    ]
    assert not Taint().is_being_written(str(env.work))


def test_under_review_the_workspace_is_tainted_by_apply(env):
    ok(env.sh("echo x > new", ["--review"]))
    assert tainted(env, "project") == []
    ok(env.cli("apply", "last"))
    assert Taint().was_changed(f"{env.work}/new") and not Taint().is_being_written(str(env.work))


def test_a_folder_is_tainted_before_the_command_starts_and_a_kill_ends_the_period(env):
    process = env.start("echo up; sleep 60")
    assert Taint().is_being_written(str(env.work))
    process.kill()
    wait_for(lambda: not Taint().is_being_written(str(env.work)))


def test_the_end_of_a_period_separates_changes_within_one_clock_tick(env):
    for number in range(10):
        during, after = env.work / f"during-{number}", env.work / f"after-{number}"
        with sandbox_writing(env.work):
            # In the tick in which the period began, a newer kernel gives exact times anyway.
            time.sleep(0.02)
            during.touch()
        after.touch()
        assert Taint().was_changed(str(during)) and not Taint().was_changed(str(after))


def test_a_missing_list_is_rebuilt_from_the_records(env):
    env.host("mkdir ../out ../other ../looked-at; touch before; sleep 2.1")
    ok(env.sh("touch during", ["--write", "~/out"]))
    ok(env.run("true", flags=["-C", "~/looked-at", "--read-only"]))
    assert env.run("true", flags=["--write", "/", "--backend", "bubblewrap"]).returncode == 125
    put(env.state / "runs/damaged.jsonl", "{")
    shutil.rmtree(env.state / "taint")
    assert tainted(env, "project", "out", "other", "looked-at") == ["project", "out"]
    assert [Taint().was_changed(f"{env.work}/{name}") for name in ("before", "during")] == [False, True]


DAMAGE = {
    "empty": lambda content: b"",
    "garbage": lambda content: b"\xff\0" * 50,
    "cut": lambda content: content[:-2],
    "appended": lambda content: content + b"x\n",
    "other_header": lambda content: content.replace(b"1", b"0", 1),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("pattern", ["version", "*.periods", "*.guards"])
def test_a_damaged_list_stops_the_run_and_names_the_cure(env, pattern, damage):
    put(env.work / "sandbox.toml", "")
    ok(env.run("true"))
    for path in (env.state / "taint").glob(pattern):
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
    result = env.run("touch", "ran")
    assert result.returncode == 125 and f"move {env.state}/taint away" in result.stderr
    assert not (env.work / "ran").exists()
    (env.state / "taint").rename(env.root / "moved")
    ok(env.run("true"))


@pytest.mark.parametrize("flags", [["--review"], ["-C", "~/other", "--write", "~/project"]])
def test_damage_stops_a_run_that_has_no_file_to_judge(env, flags):
    env.host("mkdir ../other")
    ok(env.run("true"))
    [path] = env.state.glob("taint/*.periods")
    path.write_text("")
    assert "damaged" in env.run("true", flags=flags).stderr


def test_damage_to_the_last_period_is_found_by_every_lookup(env):
    with sandbox_writing(env.work):
        [path] = env.state.glob("taint/*.periods")
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(SandboxError, match="damaged"):
        Taint().past_roots(str(env.work))


def test_damage_to_an_earlier_period_is_found_when_it_is_needed(env):
    for _ in range(2):
        with sandbox_writing(env.work):
            put(env.work / "a", "")
    [path] = env.state.glob("taint/*.periods")
    path.write_bytes(path.read_bytes().replace(b"}\n1", b"}\nx"))
    with pytest.raises(SandboxError, match="damaged"):
        Taint().was_changed(f"{env.work}/a")


def test_an_entry_that_cannot_be_read_is_not_taken_for_a_missing_one(env):
    with sandbox_writing(env.work):
        [path] = env.state.glob("taint/*.periods")
    path.unlink()
    path.mkdir()
    with pytest.raises(SandboxError, match="Is a directory"):
        Taint().past_roots(str(env.work))


def test_a_list_of_a_newer_release_is_refused(env):
    put(env.state / "taint/version", "2\n")
    assert "newer release" in env.run("true").stderr


def test_runs_that_start_together_lose_no_period(env):
    def run(_):
        taint_store.end_periods(taint_store.begin_periods([str(env.work)]))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, range(200)))
    [path] = env.state.glob("taint/*.periods")
    assert path.read_text().count("\n") == 201 and not Taint().is_being_written(str(env.work))


def test_a_scratch_state_folder_shares_the_list(env):
    with sandbox_writing(env.work), taint_store.scratch_state(env.root / "scratch"):
        assert taint_store.folder().startswith(f"{env.root}/scratch/")
        assert tainted(env, "project") == ["project"]

import pytest
from support.env import put
from support.records import Run, cli, objects

from sandbox.audit.runs import find
from sandbox.cli import runs
from sandbox.util.errors import SandboxError


def test_runs_are_listed_in_order_with_their_ending(env):
    made = [Run("make", "all tests").end(2), Run().end()]
    rows = objects("runs")
    assert [(row["run"], row["exit_code"], row["held"]) for row in rows] == [
        (made[0].id, 2, None),
        (made[1].id, 0, None),
    ]
    line = cli("runs").stdout.splitlines()[1]
    assert line.startswith(made[0].id)
    assert line.endswith(f"exit 2  1.5 s     -  {env.work}  make 'all tests'")
    assert objects("runs", "--until", "1h") == []


def test_a_long_list_is_cut_but_never_hides_a_live_run(monkeypatch):
    monkeypatch.setattr(runs, "_SHOWN", 1)
    live, _, latest = Run(), Run().end(), Run().end()
    result = cli("runs")
    assert [line.split()[0] for line in result.stdout.splitlines()[1:]] == [live.id, latest.id]
    assert "1 older run left out" in result.stderr
    assert len(cli("runs", "--all").stdout.splitlines()) == 4


def test_last_is_the_latest_run_of_this_workspace(env, monkeypatch):
    here = Run().end()
    for folder in (env.work / "inner", env.home / "other"):
        folder.mkdir()
    monkeypatch.chdir(env.home / "other")
    other = Run().end()
    assert objects("logs", "last")[0]["run"] == other.id
    assert objects("logs", "last", "-C", env.work / "inner")[0]["run"] == here.id


def test_a_runs_name_is_neither_a_glob_nor_a_path_nor_ambiguous(env):
    for name in ("runs/abc1", "runs/abc2", "other"):
        put(env.state / f"{name}.jsonl", "")
    assert find("abc1", env.work) == "abc1"
    for name, message in {"*1": "no run", "../other": "no run", "abc": "several runs"}.items():
        with pytest.raises(SandboxError, match=message):
            find(name, env.work)

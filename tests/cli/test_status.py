import json
import os

import pytest
from support.env import SECRET, ok, put
from support.records import cli

from sandbox import SandboxError
from sandbox.cli.status import StatusFile


def test_the_status_file_replaces_a_symlink_that_the_run_left(tmp_path):
    target, path = put(tmp_path / "target", "before"), tmp_path / "status.json"
    status = StatusFile(str(path))
    path.unlink()
    path.symlink_to(target)
    status.write(exit_code=0)
    assert (target.read_text(), json.loads(path.read_text())) == ("before", {"v": 1, "exit_code": 0})


def test_the_status_file_does_not_follow_a_symlink_that_wins_the_race(tmp_path, monkeypatch):
    target, path = put(tmp_path / "target", "before"), tmp_path / "status.json"
    path.symlink_to(target)
    with monkeypatch.context() as patch, pytest.raises(SandboxError, match="cannot write"):
        patch.setattr(os, "unlink", lambda *_, **__: None)  # As if the link were put back at once.
        StatusFile(str(path))
    assert target.read_text() == "before"


def test_the_status_file_stays_in_its_folder_when_that_is_swapped_for_a_symlink(tmp_path):
    target = put(tmp_path / "outside/status.json", "before")
    (folder := tmp_path / "out").mkdir()
    status = StatusFile(str(folder / "status.json"))
    folder.rename(tmp_path / "moved")
    folder.symlink_to(target.parent)
    status.write(exit_code=0)
    assert target.read_text() == "before" and (tmp_path / "moved/status.json").read_text()


def test_an_earlier_status_is_cleared_before_the_run(tmp_path):
    path = put(tmp_path / "status.json", '{"exit_code": 0}')
    status = StatusFile(str(path))
    assert path.read_text() == ""
    status.write()


def test_a_failure_to_start_is_written_to_the_status_file(env):
    path = put(env.work / "status.json", '{"exit_code": 0}')
    assert cli("exec", "--status-file", path, "--timeout", "soon", "true").returncode == 125
    status = json.loads(path.read_text())
    assert status["exit_code"] is None and "timeout" in status["error"]


@pytest.mark.parametrize("command", ["exec --status-file {} true", "report -o {}"])
def test_no_file_is_written_through_a_symlink_that_an_earlier_run_left(env, command):
    env.host("mkdir ../results")
    ok(env.sh("ln -s ~/.ssh out"))
    env.host("ln -s ../results mine")
    result = cli(*command.format("out/id_ed25519").split())
    assert result.returncode == 125 and "a sandbox could have made" in result.stderr
    assert (env.home / ".ssh/id_ed25519").read_text() == SECRET
    ok(env.cli(*command.format("mine/file").split()))
    assert (env.home / "results/file").read_text()

import json
import os

from support.env import put

from sandbox.runtime import git_trace
from sandbox.runtime.git_trace import GitProcess


def log(*events):
    lines = (
        json.dumps({"event": name, "sid": sid, **rest}, separators=(",", ":")) for sid, name, rest in events
    )
    return "".join(f"{line}\n" for line in lines)


MERGE = [
    ("m", "def_repo", {"worktree": "/a"}),
    ("m", "cmd_name", {"hierarchy": "pull/merge"}),
    ("m", "error", {"msg": "one\n\tfile\nadvice"}),
    ("m", "atexit", {"code": 1}),
]
FAILED_MERGE = GitProcess(["pull", "merge"], "/a", ["one"], ["file"])


def test_a_symlink_or_a_fifo_in_place_of_the_log_is_not_read(tmp_path):
    (tmp_path / "link").symlink_to(put(tmp_path / "log", log(*MERGE)))
    os.mkfifo(tmp_path / "fifo")
    assert git_trace.read(f"{tmp_path}/link") == git_trace.read(f"{tmp_path}/fifo") == []
    assert git_trace.read(f"{tmp_path}/log") == [FAILED_MERGE]


def test_the_second_exit_of_detached_maintenance_is_not_that_of_the_next_command(tmp_path):
    ended = ("gc", "atexit", {"code": 0})
    for position in range(len(MERGE) + 1):
        path = put(tmp_path / "log", log(ended, *MERGE[:position], ended, *MERGE[position:]))
        assert git_trace.read(str(path)) == [GitProcess(succeeded=True), FAILED_MERGE]


def test_a_submodule_that_a_command_opens_is_not_its_worktree(tmp_path):
    path = put(tmp_path / "log", log(*MERGE, ("m", "def_repo", {"worktree": "/a/sub"})))
    assert git_trace.read(str(path)) == [FAILED_MERGE]


def test_a_forged_log_does_not_break_the_end_of_a_run(env):
    env.repo()
    odd = ["/\0", "/\ud800", f"{env.work}/\udcff", str(env.work), 1, None, [1], {}]
    events = [
        (sid, name, rest)
        for sid in odd
        for value in odd
        for name, rest in (
            ("start", {"argv": [value]}),
            ("def_repo", {"worktree": sid}),
            ("cmd_name", {"hierarchy": "commit"}),
            ("cmd_name", {"hierarchy": [value]}),
            ("error", {"msg": f"unable to unlink old '{value}': no\n\t{value}"}),
            ("error", {"msg": value}),
            ("atexit", {"code": 0}),
        )
    ]
    put(env.work / "forged", log(*events) + '{"event":"error",\n{"event":"error","msg":' + "[" * 100_000)
    result = env.sh("cp forged /var/tmp/.git-trace; mkfifo .git/x; mv .git/x .git/logs/HEAD")
    assert (result.returncode, "Traceback" in result.stderr) == (0, False)

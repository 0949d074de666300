import os

from support.env import put

from sandbox.runtime import git_trace

LOG = "version 2\nworktree /a\ncmd_name merge (pull/merge)\nerror one\natexit elapsed:0.1 code:1\n"


def test_a_symlink_or_a_fifo_in_place_of_the_log_is_not_read(tmp_path):
    (tmp_path / "link").symlink_to(put(tmp_path / "log", LOG))
    os.mkfifo(tmp_path / "fifo")
    assert git_trace.read(f"{tmp_path}/link") == git_trace.read(f"{tmp_path}/fifo") == []
    assert git_trace.read(f"{tmp_path}/log")[-1] == git_trace.GitProcess(["pull", "merge"], "/a", ["one"])


def test_a_forged_log_does_not_break_the_end_of_a_run(env):
    env.repo()
    lines = (
        r"atexit x\nerror \0\377 '/\0'\nworktree /\0\nversion 1\nworktree $PWD/\377\ncmd_name x (commit)\n"
    )
    result = env.sh(
        f"""printf "{lines}atexit code:0\\n" > /var/tmp/.git-trace; mkfifo .git/x; mv .git/x .git/logs/HEAD"""
    )
    assert (result.returncode, "Traceback" in result.stderr) == (0, False)

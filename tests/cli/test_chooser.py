import os

from support.env import ok


def answer(terminal, *dialogue):
    for question, reply in dialogue:
        terminal.expect(question)
        terminal.expect("] ")
        terminal.type(reply)
    assert terminal.wait() == 0


def test_the_user_chooses_files_commits_and_flagged_files(env):
    env.host("mkdir gone; touch gone/a")
    env.repo()
    ok(env.sh("git branch side; rm -r gone; echo payload | tee a b .envrc", ["--review"]))
    terminal = env.terminal("apply", "-i")
    answer(
        terminal,
        ("added a", "s\n"),
        ("+payload", "y\n"),
        ("added b", "\n"),
        ("deleted gone/a", "Yes\n"),
        ("the commits", "n\n"),
        (".envrc (flagged", "y\n"),
    )
    assert sorted(os.listdir(env.work)) == [".envrc", ".git", "a", "a.txt"] and "side" not in env.host(
        "git branch"
    )


def test_taking_the_rest_takes_nothing_flagged_and_quitting_takes_nothing(env):
    terminal = env.terminal(*env.exec_args("touch", "a", "b", ".envrc", flags=["--review"]))
    answer(terminal, ("choose files", "c\n"), ("added a", "y\n"), ("added b", "\x04"))
    assert os.listdir(env.work) == []
    answer(env.terminal("apply", "-i"), ("added a", "a\n"))
    assert sorted(os.listdir(env.work)) == ["a", "b"]
    assert "needs a terminal" in env.cli("apply", "-i").stderr

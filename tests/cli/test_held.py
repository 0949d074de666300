"""The prompts that apply or discard held changes."""

import sys

from support.env import Terminal, ok


def test_input_from_before_a_question_is_not_its_answer(env):
    source = "import select; from sandbox.cli.questions import ask; select.select([0], [], []); print([ask('well?')])"
    terminal = Terminal(env, [sys.executable, "-c", source])
    terminal.type("early\n")
    terminal.expect("well?")
    terminal.type("late\n")
    assert terminal.wait() == 0 and "['late']" in terminal.screen


def test_discarding_and_applying_flagged_changes_each_need_a_second_yes(env):
    terminal = env.terminal(*env.exec_args("touch", "plain", ".envrc", flags=["--review"]))
    for question, answer in [("K/d]", "d"), ("for good?", ""), ("K/d]", "a"), ("apply these too?", "")]:
        terminal.expect(question, 15)
        terminal.type(f"{answer}\n")
    assert terminal.wait() == 0 and [path.name for path in env.work.iterdir()] == ["plain"]
    terminal = env.terminal("apply", "last")
    terminal.expect("apply these too?")
    terminal.type("y\n")
    assert terminal.wait() == 0 and (env.work / ".envrc").exists()


def test_a_held_back_file_name_cannot_forge_a_line_of_output(env):
    ok(env.sh('mkdir "$(printf "a\\nforged")"; touch "$(printf "a\\nforged")/.envrc"', ["--review"]))
    assert "a\\nforged/.envrc" in env.cli("apply", "last").stderr
    assert "a\\nforged/.envrc" in env.cli("diff", "last", "--patch").stderr


def test_a_conflict_at_the_end_of_a_run_can_be_merged_there(env):
    env.host("seq 30 > a")
    terminal = env.terminal(*env.exec_args("sed", "-i", "1s/.*/run/", "a", flags=["--review"]))
    terminal.expect("K/d]")
    env.host("echo mine >> a")
    terminal.type("a\n")
    terminal.expect("merge now?")
    terminal.type("y\n")
    assert terminal.wait() == 0 and env.host("sed -n '1p;$p' a") == "run\nmine\n"

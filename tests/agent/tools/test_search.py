import os

from support.env import put
from support.scripted import call


def test_glob_includes_ignored_files_and_grep_leaves_them_out(env, agent):
    put(env.work / ".gitignore", "build\n")
    for number, name in enumerate(["src/old.py", "build/new.py", *(f"many/{n}.txt" for n in range(120))]):
        os.utime(put(env.work / name, "-needle\n" * (name.endswith("py") * 2)), (number, number))
    greps = [call("Grep", pattern="-need.e", output_mode=mode, glob="*.py") for mode in ("content", "count")]
    steps = [
        call("Glob", pattern="**/*.py"),
        call("Glob", pattern="many/*.{txt,md}"),
        call("Grep", pattern="needle"),
    ]
    newest, many, files, content, count, bad = agent([*steps, *greps, call("Grep", pattern="(")]).outputs
    assert (
        newest == "build/new.py\nsrc/old.py"
        and many.startswith("many/119.txt")
        and "cut at 100 of 120" in many
    )
    assert (files, content, count) == (
        "src/old.py",
        "src/old.py:1:-needle\nsrc/old.py:2:-needle",
        "src/old.py:2",
    )
    assert "regex" in bad


def test_a_pattern_or_a_path_is_never_taken_for_an_option_of_ripgrep(env, agent):
    """Grep counts as reading, so `--pre` must not make it run a program."""
    put(env.work / "--pre=sh", "needle\n")
    put(env.work / "script", "touch ran # --pre=sh\n")
    steps = [call("Grep", pattern="needle", path="--pre=sh"), call("Grep", pattern="--pre=sh")]
    assert agent(steps).outputs == ["--pre=sh", "script"] and not (env.work / "ran").exists()


def test_a_search_leaves_out_a_denied_file_that_appeared_after_the_start(agent):
    make = call("Bash", command=r"echo word > a:b.txt; cp a:b.txt a.key; printf 'word\0' > binary")
    searches = [
        call("Grep", pattern="word", output_mode=mode) for mode in ("files_with_matches", "content", "count")
    ]
    steps = [
        *searches,
        call("Glob", pattern="a*"),
        call("Grep", pattern="word", path="binary", output_mode="content"),
    ]
    *found, binary = agent(make, steps, flags=["--disallowedTools", "Read(*.key)"]).outputs[1:]
    assert found == ["a:b.txt", "a:b.txt:1:word", "a:b.txt:1", "a:b.txt"] and "binary file matches" in binary


def test_a_denied_file_is_left_out_of_context_lines_and_of_a_search_through_a_symlink(agent):
    make = "mkdir d; ln -s d link; for n in a.txt b.key c.txt d.key; do echo word > d/$n; done"
    steps = [
        call("Grep", pattern="word", path=path, output_mode="content", **{"-C": 1}) for path in (".", "link")
    ]
    flags = ["--disallowedTools", "Read(./d/*.key)"]
    _, direct, linked, names = agent(
        call("Bash", command=make), [*steps, call("Glob", pattern="link/*")], flags=flags
    ).outputs
    assert direct == "d/a.txt:1:word\n--\nd/c.txt:1:word" == linked.replace("link/", "d/")
    assert sorted(names.split()) == ["link/a.txt", "link/c.txt"]


def test_a_search_whose_output_is_cut_says_so_and_shows_only_whole_lines(env, tools, monkeypatch):
    monkeypatch.setattr("sandbox_first_agent.environment._MAX_OUTPUT_BYTES", 1000)
    put(env.work / "a", "a word of some length\n" * 500)
    *lines, note = tools("Grep", pattern="word", output_mode="content").text.split("\n")
    assert lines == [f"a:{n}:a word of some length" for n in range(1, len(lines) + 1)] and "cut short" in note

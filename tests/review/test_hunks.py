import random
import subprocess

from review.helpers import under_review

from sandbox.review.git import scratch_repo


def random_text(pick):
    lines = ["a", "b", "", "diff --git a/1 b/1", "@@ -1 +1 @@", "--- a", "\\ x", "é\r", "\f"]
    return "\n".join(pick.choices(lines, k=pick.randint(0, 40))) + pick.choice(["", "\n"])


def test_the_hunks_of_many_files_lead_from_each_old_text_to_its_new(env, monkeypatch):
    monkeypatch.setattr(scratch_repo, "_BATCH_BYTES", 5000)
    pick, new = random.Random(0), env.work / "new"
    new.mkdir()
    for number in range(60):
        for folder in (env.work, new):
            (folder / str(number)).write_text(random_text(pick), newline="")
    patch = under_review(env.work, "cp new/* .").patch()
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=patch, check=True)
    assert all(path.read_bytes() == (env.work / path.name).read_bytes() for path in new.iterdir())


def test_a_small_edit_gives_a_small_hunk_and_without_git_the_whole_file_is_shown(env, monkeypatch):
    env.host("seq 100 > a")
    changes = under_review(env.work, "sed -i s/^50$/x/ a")
    assert "a  +1 -1" in changes.diff()
    monkeypatch.setattr(scratch_repo, "find_program", lambda *_: None)
    assert "a  +100 -100" in changes.diff() and "\n+x\n" in changes.diff()

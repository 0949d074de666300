from support.env import SECRET, put
from support.trees import snapshot

from sandbox import Policy, Sandbox


def test_hidden_and_read_only_paths_stay_so_under_review(review_env):
    put(review_env.work / "sub/.env", SECRET)
    put(review_env.work / "sub/locked", "old\n")
    before = snapshot(review_env.work)
    script = """cat sub/.env; echo new > sub/locked; echo new > sub/free
        python3 -c 'import os; os.rename("sub", "moved")'; echo result: $(cat sub/locked sub/free)"""
    with Sandbox(Policy(filesystem={"review": True, "protect": ["sub/locked"]}), review_env.work) as box:
        output = box.run(["sh", "-c", script]).stdout.decode()
    assert "result: old new" in output and SECRET not in output
    assert snapshot(review_env.work) == before


def test_only_the_user_can_read_held_changes(review_env):
    review_env.sh("echo x > a", umask=0o022)
    [folder] = review_env.state.glob("held/*")
    assert folder.stat().st_mode & 0o777 == 0o700

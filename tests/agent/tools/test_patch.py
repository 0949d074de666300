import os

from support.env import put
from support.scripted import call


def test_both_patch_formats_apply_whole_or_not_at_all(env, agent):
    env.repo()
    put(env.work / "b", "def f():\r\n  pass\r\ndef g():\r\n  pass\r\n", 0o755)
    unified = (
        "--- a/a.txt\n+++ b/a.txt\n@@ -1 +1 @@\n-one\n+two\n--- /dev/null\n+++ b/{}\n@@ -0,0 +1 @@\n+new\n"
    )
    codex = "*** Begin Patch\n*** Update File: b\n*** Move to: c\n@@ def g():\n-  pass\n+  return\n"
    codex += "*** Delete File: a.txt\n"
    patches = [
        unified.format(".git/hooks/x"),
        unified.format("x") + "--- a/b\n+++ b/b\n@@\n-absent\n",
        unified.format("d/new"),
    ]
    outputs = agent(
        [call("ApplyPatch", patch=patch) for patch in (*patches, codex + "*** End Patch")]
    ).outputs
    assert "Nothing was changed" in outputs[0] and "does not match" in outputs[1]
    assert sorted(os.listdir(env.work)) == [".git", "c", "d"] and os.access(env.work / "c", os.X_OK)
    assert (env.work / "c").read_bytes() == b"def f():\r\n  pass\r\ndef g():\r\n  return\r\n"


def test_a_patch_overwrites_no_existing_file_by_adding_or_moving(env, agent):
    put(env.work / "a", "a\n")
    put(env.work / "b", "b\n")
    patches = [
        "*** Add File: b\n+new",
        "*** Update File: a\n*** Move to: b",
        "*** Update File: a\n*** Move to: c",
    ]
    outputs = agent([call("ApplyPatch", patch=patch) for patch in patches]).outputs
    assert ["exists already" in output for output in outputs] == [True, True, False]
    assert {path.name: path.read_text() for path in env.work.iterdir()} == {"b": "b\n", "c": "a\n"}


def test_a_path_rule_applies_to_both_ends_of_a_move(env, agent):
    for name in ("a", "lock"):
        put(env.work / name, "text\n")
    moves = [("lock", "b"), ("a", "lock2"), ("a", "b")]
    steps = [call("ApplyPatch", patch=f"*** Update File: {old}\n*** Move to: {new}") for old, new in moves]
    outputs = agent(steps, config='permissions.ask = ["Edit(lock*)"]').outputs
    assert [output.startswith("Refused") for output in outputs] == [True, True, False]

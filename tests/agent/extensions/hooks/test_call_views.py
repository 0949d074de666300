from support.env import put
from support.hooks import ALLOW, ASKING, LOG, claude_settings, hook, logged, prints
from support.scripted import call


def test_a_hook_for_edits_sees_each_file_of_a_patch(env, agent):
    config = hook("PreToolUse", f'! grep -q \'"file_path": "{env.work}/lock"\' || exit 2', matcher="Edit")
    steps = [
        call("ApplyPatch", patch=f"*** Add File: a\n+x\n*** Add File: {name}\n+x")
        for name in ("./lock", "c/../lock", "b")
    ]
    assert agent(steps, config=config).outputs == ["Refused: a hook blocked it"] * 2 + ["patched a, b"]


def test_a_guard_for_edit_or_write_stops_the_same_change_by_a_patch_or_a_symlink(env, agent):
    guard = """import json, sys
given = json.load(sys.stdin); fields = given['tool_input']
text = fields['content'] if given['tool_name'] == 'Write' else fields['new_string']
sys.exit(2 * (fields['file_path'].endswith('.lock') or 'forbidden' in text))"""
    (
        put(env.work / "a.lock", "one\n"),
        put(env.work / "a.txt", "one\n"),
        (env.work / "link").symlink_to("a.lock"),
    )
    claude_settings(env, PreToolUse=[{"matcher": "Edit, Write", "command": "python3", "args": ["-c", guard]}])
    patches = [
        "*** Add File: new\n+forbidden",
        "*** Update File: a.txt\n-one\n+forbidden",
        "*** Delete File: a.lock",
        "*** Update File: a.lock\n*** Move to: b.txt",
        "diff --git a/a.lock b/a.lock\nold mode 100644\nnew mode 100755",
        "*** Update File: link\n-one\n+two",
        "*** Update File: a.txt\n-one\n+two",
    ]
    outputs = agent([call("ApplyPatch", patch=patch) for patch in patches]).outputs
    assert outputs == ["Refused: a hook blocked it"] * 6 + ["patched a.txt"]


def test_a_patch_is_approved_only_as_a_whole_and_rewritten_only_as_a_patch(env, agent):
    config = hook("PreToolUse", f'grep -q \'"file_path": "[^"]*md"\' && {ALLOW}; true', matcher="Write")
    rewrite = prints(updatedInput={"file_path": "other", "content": ""})
    config += hook("PreToolUse", rewrite, matcher="Write", **{"if": "Write(*.js)"})
    config += hook("PreToolUse", LOG, matcher="ApplyPatch")
    patches = [
        "*** Add File: a.md\n+x\n*** Add File: a.sh\n+x",
        "*** Add File: a.js\n+x",
        "*** Add File: a.md\n+x",
    ]
    asked, rewritten, allowed = agent(
        [call("ApplyPatch", patch=patch) for patch in patches], config=config, flags=ASKING
    ).outputs
    assert "needs approval" in asked and "use Edit or Write" in rewritten and allowed == "patched a.md"
    assert [logged(env)[-1][key] for key in ("tool_name", "tool_input")] == [
        "ApplyPatch",
        {"patch": patches[2], "file_path": f"{env.work}/a.md"},
    ]


def test_a_patch_is_shown_with_absolute_paths_in_the_form_that_a_hook_matches(env, agent):
    put(env.work / "a", "one\r\ntwo\r\n")
    patch = "*** Update File: sub/../a\n one\n-two\n+three"
    config = hook("PreToolUse", LOG, matcher="Write") + hook("PostToolUse", LOG, matcher="Write|Edit")
    agent(call("ApplyPatch", patch=patch), config=config)
    common = {"file_path": f"{env.work}/a", "patch": patch}
    assert [(each["tool_name"], each["tool_input"]) for each in logged(env)] == [
        ("Write", common | {"content": "one\nthree\n"}),
        ("Edit", common | {"old_string": "one\ntwo", "new_string": "one\nthree", "replace_all": False}),
    ]
    assert logged(env)[1]["tool_response"]["filePath"] == f"{env.work}/a"

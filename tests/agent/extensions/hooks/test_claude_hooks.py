import json
import re

import pytest
from sandbox_first_agent.extensions.hooks import claude_hooks
from support.env import put

from sandbox.policy import trust
from sandbox.policy.extension_tables import GUARD_EVENTS, Hook
from sandbox.policy.layers import combine
from sandbox.util.errors import PolicyError

USER, PROJECT = ".claude/settings.json", ".claude/settings.local.json"


def hooks(event="PreToolUse", matcher="", **fields):
    return {event: [{"matcher": matcher, "hooks": [{"type": "command", "command": "guard", **fields}]}]}


def load(env, given=None, skipped=(), events=None):
    if given is not None:
        put(env.home / USER, json.dumps({"hooks": given}))
    notices, warnings = [], []
    layers = claude_hooks.find_layers(env.work, skipped, notices.append, warnings.append, events)
    return combine(layers).hooks, notices, warnings


def test_each_key_of_a_hook_is_carried_over(env):
    fields = {"args": [], "if": "Bash(git *)", "timeout": 5, "async": True}
    inert = {"statusMessage": "x", "once": True, "description": "x", "shell": "bash", "type": "Command "}
    found, notices, _ = load(
        env, hooks(" pretooluse", ["Bash", "Edit"], onFailure="block", **fields, **inert)
    )
    assert found.PreToolUse == (Hook(command="guard", matcher="Bash|Edit", on_failure="block", **fields),)
    assert not notices


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (hooks(type="prompt"), "of type prompt"),
        (hooks("Stop", type="agent"), "of type agent"),
        (hooks("UserPromptSubmit", type="http", **{"async": True}), "of type http"),
        (hooks("PermissionRequest", type="mcp_tool"), "of type mcp_tool"),
        (hooks("TaskCompleted"), "no such event"),
        (hooks("UserPromptExpansion"), "no such event"),
        (hooks("PreToolUs"), "no such event"),
        (hooks(host=True), "unknown key host"),
        (hooks(shell="powershell"), "powershell"),
        (hooks(matcher=r"\p{L}+"), "not a regular expression"),
        (hooks(command=""), "command"),
        (hooks(args="a b"), "must be a list"),
        (hooks(**{"if": "Bash(git *"}), "bad rule"),
        (hooks(**{"if": "Bash(git *) || Bash(rm *)"}), "one rule"),
        ({"PreToolUse": [{"command": "guard"}]}, "not in the form"),
        ({"PreToolUse": "guard"}, "not in the form"),
        ([hooks()], "no such event"),
    ],
)
def test_a_guard_that_cannot_be_run_stops_the_run_until_it_is_skipped_by_name(env, given, reason):
    with pytest.raises(PolicyError) as error:
        load(env, given)
    assert str(env.home / USER) in str(error.value) and reason in str(error.value)
    skipped = json.loads(re.search(r"skip_hooks = (.*)", str(error.value))[1])
    assert "(agent.skip_hooks)" in load(env, given, skipped)[1][0]
    with pytest.raises(PolicyError):
        load(env, hooks(type="prompt", prompt="another"), skipped)


def test_other_hooks_that_cannot_run_are_named_in_one_line(env):
    given = hooks("Notification") | hooks("WorktreeCreate") | hooks("PostToolUse", type="prompt")
    given |= hooks("Stop", **{"if": "Bash"}) | hooks("TaskCompleted", **{"async": True})
    _, [notice], _ = load(env, given | {"_comment": "x", "SessionEnd": []})
    assert all(event in notice for event in given) and "\n" not in notice and "_comment" not in notice


def test_a_guard_stops_only_a_way_in_that_has_its_event(env):
    assert load(env, hooks("PreModelSwitch"), events=GUARD_EVENTS)[1]
    for given in (hooks("Stop", type="prompt"), hooks("PostToolBatch")):
        assert load(env, given, events=["PreToolUse"])[1]
        with pytest.raises(PolicyError):
            load(env, given, events=GUARD_EVENTS)


def test_a_projects_guards_need_trust_and_an_edit_does_not_lift_them(env):
    path = put(env.work / PROJECT, json.dumps({"hooks": hooks()}))
    found, _, [warning] = load(env)
    assert not found.PreToolUse and "PreToolUse 'guard'" in warning and "sandbox trust" in warning
    trust.trust(path, path.read_bytes())
    assert load(env)[0].PreToolUse
    put(path, path.read_text() + "\n")
    with pytest.raises(PolicyError, match="has changed since it was trusted"):
        load(env)


@pytest.mark.parametrize(
    ("user", "project", "trusted", "running"),
    [
        (True, None, True, []),
        (True, False, True, ["user", "project"]),
        (True, False, False, []),
        (None, True, True, ["user"]),
    ],
)
def test_a_project_cannot_disable_the_users_hooks(env, user, project, trusted, running):
    for path, name, switch in ((env.home / USER, "user", user), (env.work / PROJECT, "project", project)):
        given = {"hooks": hooks(command=name)} | ({} if switch is None else {"disableAllHooks": switch})
        put(path, json.dumps(given))
    if trusted:
        trust.trust(path, path.read_bytes())
    assert [hook.command for hook in load(env)[0].PreToolUse] == running


def test_an_unknown_event_counts_as_one_that_can_block():
    events = ("pre_tool_use", "TaskCompleted", "PreTolUse", "PostToolUse", "Notification")
    assert list(map(claude_hooks.can_block, events)) == [True, True, True, False, False]

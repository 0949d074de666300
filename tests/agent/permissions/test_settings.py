import json

import pytest
from sandbox_first_agent.permissions import settings
from support.env import ok, put
from support.scripted import call

from sandbox import PolicyError
from sandbox.policy import trust
from sandbox.policy.layers import combine


def test_claude_codes_settings_deny_at_once_and_allow_once_trusted(env, agent):
    rules = {
        "allow": ["Bash(touch *)"],
        "deny": ["Bash(rm *)", "Read(/etc/passwd)"],
        "additionalDirectories": ["/"],
    }
    put(env.work / ".claude/settings.json", "\ufeff" + json.dumps({"permissions": rules, "model": "x"}))
    steps, flags = (
        [call("Bash", command="touch a"), call("Bash", command="rm b")],
        ["--permission-mode", "ask"],
    )
    model = agent(steps, flags=flags)
    assert "needs approval" in model.outputs[0] and "denied by" in model.outputs[1]
    assert all(
        word in model.stderr
        for word in ("sandbox trust", "additionalDirectories", "model", "Read(//etc/passwd)")
    )
    ok(env.cli("trust"))
    assert agent(steps, flags=flags).outputs[0] == "exit code 0"


def load(env):
    return combine(list(settings.find_layers(env.work, lambda _: None))).permissions


@pytest.mark.parametrize("name", settings.CLAUDE_FILES)
def test_an_untrusted_settings_file_can_only_restrict(env, name):
    put(env.home / ".claude/settings.json", '{"permissions": {"defaultMode": "default", "allow": ["Glob"]}}')
    path = put(
        env.work / name, '{"permissions": {"defaultMode": "auto", "allow": ["Bash"], "ask": ["Edit"]}}'
    )
    assert (load(env).mode, load(env).allow, load(env).ask) == ("ask", ("Glob",), ("Edit",))
    trust.trust(path, path.read_bytes())
    assert (load(env).mode, load(env).allow) == ("auto", ("Glob", "Bash"))
    put(path, '{"permissions": {"defaultMode": "plan", "allow": ["Bash"]}}')
    assert (load(env).mode, load(env).allow) == ("plan", ("Glob",))


@pytest.mark.parametrize(
    "content", ["{", "[]", '{"permissions": {"deny": "Bash"}}', '{"permissions": {"deny": ["Bash("]}}']
)
def test_a_settings_file_whose_denials_cannot_be_read_is_an_error(env, content):
    path = put(env.work / ".claude/settings.json", '{"permissions": {"allow": ["Bash("], "deny": ["Edit"]}}')
    assert load(env).deny == ("Edit",)
    put(path, content)
    with pytest.raises(PolicyError, match=r"settings\.json"):
        load(env)


def test_saved_answers_hold_for_one_workspace_and_are_kept_outside_it(env):
    settings.save(str(env.work), "allow", "Bash")
    settings.save(str(env.home / "other"), "allow", "Edit")
    assert load(env).allow == ("Bash",) and not list(env.work.iterdir())

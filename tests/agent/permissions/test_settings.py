import json

import pytest
from sandbox_first_agent.permissions import settings
from support.env import SECRET, ok, put
from support.origins import Origin
from support.scripted import ScriptedModel, call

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


@pytest.mark.parametrize("way", ["run", "subfolder", "batch"])
def test_the_denials_of_a_sandbox_block_hold_without_trust_and_its_grants_do_not(env, agent, way):
    denied, allowed = Origin(env, "denied.test"), Origin(env, "allowed.test")
    block = {
        "filesystem": {
            "denyRead": ["./sub/private", "~/"],
            "denyWrite": ["sub/deploy.sh"],
            "allowRead": ["."],
        },
        "network": {"deniedDomains": ["denied.test"], "allowedDomains": ["granted.test"]},
    }
    put(env.work / ".claude/settings.json", json.dumps({"sandbox": block}))
    for name in ("private/key", "deploy.sh", "open"):
        put(env.work / "sub" / name, f"{name}\n")
    put(env.home / "data/file", SECRET)
    script = f"""cd {env.work}/sub; cat private/key open {env.home}/data/file
        for name in deploy.sh open; do echo > $name && echo wrote $name; done
        curl -sf {denied.url} http://granted.test/ {allowed.url}"""
    flags = [*denied.flags, *allowed.flags, "--read", env.home / "data"]
    step = call("Bash", command=f"({script}) 2>/dev/null")
    if way == "batch":
        model = ScriptedModel(env, step)
        put(env.home / ".config/sandbox/config.toml", f'[agent]\nbase_url = "{model.url}"')
        put(env.work / "tasks.jsonl", '{"id": "a", "task": "x", "workspace": "sub"}\n')
        ok(env.cli("batch", *flags, "tasks.jsonl"))
    else:
        model = agent(step, flags=[*flags, *["-C", "sub"] * (way == "subfolder")])
    assert model.outputs[0].endswith("stdout:\nopen\nwrote open\nhello") and denied.connections == 0
    assert "blocked granted.test" in model.outputs[0]
    assert way != "run" or "sandbox init --from" in model.stderr

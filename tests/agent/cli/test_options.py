"""What `--resume` does to the policy of `run` and `chat`."""

import json
import shutil
from pathlib import Path

import pytest
from support.env import SECRET, ok, put
from support.scripted import ScriptedModel, call

RESUME = ["--resume", "last"]
SAMPLES = Path(__file__).parents[2] / "samples"


def recorded(env):
    return env.events()[0]["policy"]


def test_a_chain_of_resumes_keeps_the_first_runs_guards(env, agent):
    put(env.work / "secret", SECRET)
    put(env.work / "plain", "readable")
    probe = call("Bash", command="cat secret plain; touch made && echo WROTE")
    flags = [
        "--hide",
        "secret",
        "--read-only",
        "--disallowedTools",
        "Write",
        "--deny",
        "a.test",
        "--timeout",
        "99",
    ]
    model = agent(
        flags=[*flags, "--permission-mode", "acceptEdits", "--allowedTools", "Bash", "--max-turns", "7"]
    )
    first = recorded(env)
    for _ in range(2):
        agent(probe, flags=RESUME, model=model)
        assert recorded(env) == first and model.stderr.startswith("turn 1") and "Write" not in model.tools(-1)
        assert "readable" in model.outputs[-1] and not any(w in model.outputs[-1] for w in (SECRET, "WROTE"))
    assert all(word in agent(probe).outputs[0] for word in (SECRET, "WROTE"))


def test_a_resumed_run_stays_with_the_server_that_a_variable_named(env, agent):
    local, provider = ScriptedModel(env), ScriptedModel(env)
    env.environ["OPENAI_BASE_URL"] = local.url
    agent(flags=["--model", "local"], model=local)
    env.environ["OPENAI_BASE_URL"] = provider.url
    agent(flags=RESUME, model=local, config=f'agent = {{model = "other", base_url = "{provider.url}"}}')
    assert [request["model"] for request in local.requests] == ["local"] * 2 and not provider.requests
    assert "keeps its own agent.model, agent.base_url" in local.stderr
    agent(flags=[*RESUME, "-q", "--base-url", provider.url], model=provider)
    assert len(provider.requests) == 1 and f'agent.base_url is "{provider.url}", and was' in provider.stderr


def test_a_resumed_run_gains_the_configs_new_denials_but_not_its_new_grants(env, agent):
    put(env.home / "notes/a", "a note")
    put(env.work / "late", SECRET)
    named = put(env.root / "named.toml", "")
    model = agent(flags=["--in-place", "--config", named, "--pids", "500"], config="limits.pids = 400")
    put(named, 'network.deny = ["a.test"]')
    put(env.home / ".claude/skills/new/SKILL.md", "")
    put(
        env.home / ".claude/settings.json", '{"permissions": {"deny": ["Read(late)"], "allow": ["WebFetch"]}}'
    )
    config = 'limits = {pids = 400, timeout = 50}\nfilesystem.read = ["~/notes"]\nagent.tools.Glob = false'
    agent(call("Bash", command="cat late ~/notes/a"), flags=RESUME, model=model, config=config)
    policy = recorded(env)
    assert (
        SECRET not in model.outputs[0] and "a note" not in model.outputs[0] and "Glob" not in model.tools(-1)
    )
    assert (policy["limits"]["pids"], policy["limits"]["timeout"], policy["network"]["deny"]) == (
        500,
        50,
        ["a.test"],
    )
    assert not (
        policy["filesystem"]["review"] or policy["filesystem"]["read"] or policy["permissions"]["allow"]
    )
    assert "stricter: permissions.deny" in model.stderr and "filesystem.read" in model.stderr
    agent(call("Bash", command="cat ~/notes/a"), flags=[*RESUME, "-q", "--read", "~/notes"], model=model)
    assert "a note" in model.outputs[-1] and 'filesystem.read gains ["~/notes"]' in model.stderr


def test_a_hook_that_the_config_has_gained_may_refuse_but_not_approve(agent):
    model = agent(flags=["--permission-mode", "ask"])
    approve = json.dumps("""! grep -q first || exit 2; echo '{"decision": "approve"}'""")
    steps = [call("Bash", command=f"true {word}") for word in ("first", "second")]
    agent(steps, flags=RESUME, model=model, config=f"[[hooks.PreToolUse]]\ncommand = {approve}")
    assert "a hook blocked it" in model.outputs[0] and "needs approval" in model.outputs[1]
    assert agent(steps, flags=["--permission-mode", "ask"]).outputs[1] == "exit code 0"


def test_a_resumed_run_keeps_no_config(env, agent):
    put(env.work / "sandbox.toml", 'network.allow = ["a.test"]')
    put(env.home / ".claude/CLAUDE.md", "the user's guide")
    model = agent(flags=["--no-config"])
    agent(flags=RESUME, model=model)
    assert "the user's guide" not in json.dumps(model.requests) and "not trusted" in agent(status=125).stderr


def test_no_secret_value_is_saved_and_a_lost_one_is_named(env, agent):
    config = f"""env.set.KEPT = "kept-{SECRET}"
        [mcp.web]
        url = "bad://a.test/{SECRET}"
        headers.A = "{SECRET}"
        env.B = "{SECRET}"
        """
    model = ScriptedModel(env)
    env.environ["OPENAI_BASE_URL"] = model.url.replace("//", f"//user:{SECRET}@")
    agent(flags=["-e", f"TYPED={SECRET}"], config=config, model=model)
    assert not [p for p in env.state.rglob("*") if p.is_file() and SECRET.encode() in p.read_bytes()]
    agent(call("Bash", command='echo "[$KEPT][$TYPED]"'), flags=RESUME, model=model)
    assert f"[kept-{SECRET}][]" in model.outputs[0] and "-e TYPED=VALUE" in model.stderr
    assert "set.KEPT" not in model.stderr and "mcp.web" not in model.stderr
    agent(flags=RESUME, model=model, config='env.set.KEPT = "other"')
    assert "env.set.KEPT has the value that it is given now" in model.stderr


def test_the_system_policy_applies_afresh_to_a_resumed_run(env, agent, system_policy):
    model = agent(flags=["--allow", "a.test"])
    system_policy(f'network.allow = ["b.test", "127.0.0.1:{model.origin.port}"]')
    assert "exceeds the system policy" in agent(flags=RESUME, model=model, status=125).stderr
    system_policy('permissions.deny = ["Glob"]\nbackend = "bubblewrap"')
    assert "Glob" not in agent(flags=RESUME, model=model).tools(-1)


def install_sample(env, conversation, record):
    header = json.loads((SAMPLES / conversation).read_text().splitlines()[0])
    run = header["run"]
    text = (SAMPLES / conversation).read_text().replace(header["workspace"], str(env.work))
    put(env.state / f"conversations/{run}/conversation.jsonl", text)
    put(env.state / f"runs/{run}.jsonl", record.replace(header["workspace"], str(env.work)))
    return ["--resume", run]


def test_a_conversation_of_the_first_format_resumes_under_its_recorded_policy(env, agent):
    model, provider = ScriptedModel(env), ScriptedModel(env)
    env.environ["OPENAI_BASE_URL"] = provider.url
    put(env.work / "secret", SECRET)
    start = json.loads((SAMPLES / "record-v1.jsonl").read_text().splitlines()[0])
    start["policy"]["filesystem"]["hide"] = ["secret"]
    start["policy"]["agent"]["base_url"] = model.url.removesuffix("/v1")
    start["policy"]["env"]["set"] = {"TYPED": "[not recorded]"}
    flags = install_sample(env, "conversation-v1.jsonl", json.dumps(start) + "\n")
    agent(call("Bash", command="cat secret; echo $TYPED ran"), flags=flags, model=model)
    assert "\nran" in f"\n{model.outputs[-1]}" and SECRET not in model.outputs[-1] and not provider.requests
    assert model.url in model.stderr and "TYPED" in model.stderr


def test_a_conversation_whose_policy_is_not_on_record_says_so(env, agent):
    assert "is not on record" in agent(flags=install_sample(env, "conversation-v1.jsonl", "")).stderr


def test_a_conversation_of_the_second_format_resumes_under_its_own_policy(env, agent):
    model = agent(flags=install_sample(env, "conversation-v2.jsonl", ""))
    assert recorded(env)["filesystem"]["hide"] == ["secret"] and "Write" not in model.tools()


@pytest.mark.parametrize("damage", [('"policy":{"policy"', '"other":{"policy"'), ('"provenance"', '"other"')])
def test_a_damaged_saved_policy_is_refused(env, agent, damage):
    model = agent()
    [file] = env.state.glob("conversations/*/conversation.jsonl")
    put(file, file.read_text().replace(*damage))
    assert "damaged" in agent(flags=RESUME, model=model, status=125).stderr


def test_a_grant_that_is_gone_does_not_keep_a_run_from_resuming(env, agent):
    model = agent(flags=["--read", folder := put(env.home / "data/a", "").parent])
    shutil.rmtree(folder)
    assert "no longer exists" in agent(flags=RESUME, model=model).stderr
    ok(env.cli("verify"))

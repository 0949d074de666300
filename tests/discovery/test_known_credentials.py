import json
from urllib.parse import quote

from support.env import ok, put
from support.origins import Origin, network_events
from support.records import cli

from sandbox import Policy, Sandbox
from sandbox.discovery import known_credentials
from sandbox.egress import build_settings

FIRST, LATER = "123456:fake/first", "fake-later-0123"


def test_every_place_of_a_policy_is_searched():
    policy = Policy(
        env={"keep": ["KEPT_*"], "set": {"SET_TOKEN": "fake-set", "MODE": "production"}},
        agent={"base_url": "https://a.test/fake0model0gateway0key/v1"},
        mcp={
            "a": {"command": ["a", "${ARG_TOKEN}", "${PLAIN}"], "env": {"A_KEY": "fake-mcp-env"}},
            "b": {"url": "https://a.test/fake0mcp0path0key0000/mcp", "headers": {"X-Api-Key": "${OTHER}"}},
        },
        audit={
            "forward": [{"url": "https://a.test/v1/logs", "headers": {"Authorization": "Splunk fake-hec"}}]
        },
    )
    environ = {"KEPT_SECRET": "fake-kept", "ARG_TOKEN": "fake-arg", "OTHER": "fake-header"}
    environ |= {"OPENAI_API_KEY": "fake-model", "PLAIN": "plain-value"}
    assert {value[5:] for value in known_credentials.of_policy(policy, environ)} == {
        *("set", "kept", "arg", "header", "model", "hec", "mcp-env", "model0gateway0key", "mcp0path0key0000")
    }


def test_the_proxys_events_lose_values_that_it_never_gets_even_those_learnt_later(backend_env, monkeypatch):
    env, origin, sent = backend_env, Origin(backend_env), []
    for_proxy = build_settings.for_proxy
    monkeypatch.setattr(build_settings, "for_proxy", lambda s: sent.append(for_proxy(s)) or sent[-1])
    variables = {"set": {"BOT_TOKEN": FIRST, "MODE": "production", "HIDE_TOKEN": origin.name}}
    with Sandbox(Policy(**env.settings, network=origin.network, env=variables), env.work) as box:
        box.run(["curl", "-s", f"{origin.url}/bot{quote(FIRST, safe='')}", f"{origin.url}/production"])
        box.run(["sh", "-c", f"curl -s {origin.url}/$A_KEY http://no.test/$A_KEY"], env={"A_KEY": LATER})
    events = network_events(env)
    assert [event["path"] for event in events] == ["/bot[secret]", "/production", "/[secret]", "/[secret]"]
    assert {event["host"] for event in events} == {origin.name, "no.test"} and len(origin.paths) == 3
    assert "fake" not in json.dumps(env.events()) and FIRST not in str(tuple(sent[0]))
    assert cli("verify").returncode == 0


def test_a_resumed_run_keeps_its_labels_and_never_takes_a_redacted_rule_for_another(env):
    env.environ["BOT_TOKEN"], denial = LATER, f"a.test/{LATER}/admin/**"
    put(env.work / LATER, "")
    flags = ["--review", "-e", "BOT_TOKEN", "--label", "team=a", "--hide", LATER]
    ok(env.run("true", flags=[*flags, "--allow", f"a.test/{LATER}/**", "--deny", denial]))
    assert LATER not in json.dumps(env.events()[0]["policy"]["network"])
    refused = env.run("true", flags=["--resume", "last"])
    assert refused.returncode == 125 and "a.test/[secret]/admin/**, whose credential" in refused.stderr
    resumed = env.run("true", flags=["--resume", "last", "--deny", denial, "--dry-run"])
    policy = json.loads(ok(resumed).partition("\npolicy: ")[2].splitlines()[0])
    assert policy["network"] == {"deny": [denial]} and "is left out" in resumed.stderr
    assert policy["filesystem"]["hide"] == [LATER] and policy["audit"] == {"labels": {"team": "a"}}

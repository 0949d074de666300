"""Credentials, approvals, the system policy, logging before connecting, and the upload limit."""

import asyncio

import pytest
from sandbox_first_proxy import limits
from support.origins import NAME, network_events

from sandbox import Policy, PolicyError, Sandbox


class ScriptedUser:
    """Takes the place of the control channel, and gives the same answer to every question."""

    def __init__(self, make_enforcer, answer, **settings):
        self.answer, self.questions = answer, []
        self.enforcer = make_enforcer(self, **{"may_ask": True} | settings)

    def send(self, op, host, port):
        self.questions.append(host)
        asyncio.get_running_loop().call_soon(self.enforcer.on_answer, host, port, self.answer)

    def allows(self, host=NAME, port=443, context=None):
        context = context or self.enforcer.sandbox_context()
        return asyncio.run(self.enforcer.check_connection(context, host, port)).allowed


def test_an_answer_lasts_as_long_as_it_says(make_enforcer):
    def outcome(answer):
        user = ScriptedUser(make_enforcer, answer)
        return user.allows(), user.allows(), len(user.questions)

    expected = {
        "once": (True, True, 2),
        "run": (True, True, 1),
        "always": (True, True, 1),
        "no": (False, False, 1),
        "anything else": (False, False, 1),
    }
    assert {answer: outcome(answer) for answer in expected} == expected


def test_the_user_is_not_asked_about_what_no_answer_may_allow(make_enforcer):
    barriers = [
        {"may_ask": False},
        {"deny": [NAME]},
        {"system_allow": ["other.test"]},
        {"system_allow": [f"GET {NAME}"]},
    ]
    for settings in barriers:
        user = ScriptedUser(make_enforcer, "run", **settings)
        assert (user.allows(), user.questions) == (False, []), settings
    assert ScriptedUser(make_enforcer, "run", system_allow=["*.test"]).allows()


def test_an_answer_opens_no_port_that_the_system_policy_closes(make_enforcer):
    for system_allow, opens_port_80 in ((None, True), ([f"{NAME}:443"], False)):
        user = ScriptedUser(make_enforcer, "run", system_allow=system_allow)
        assert user.allows(port=443) and user.enforcer.rules.connection(NAME, 80).allowed == opens_port_80


def test_allowing_once_keeps_the_deny_rules(make_enforcer):
    user = ScriptedUser(make_enforcer, "once", deny=[f"{NAME}/admin"])
    assert user.allows(context=(context := user.enforcer.sandbox_context()))
    assert [context.rules.request(NAME, 443, "GET", path).allowed for path in ("/", "/admin")] == [
        True,
        False,
    ]


def test_questions_over_the_limit_are_refused(make_enforcer, monkeypatch):
    monkeypatch.setattr(limits, "MAX_QUESTIONS", 2)
    enforcer = ScriptedUser(make_enforcer, "run").enforcer

    async def run():
        return await asyncio.gather(
            *(enforcer.check_connection(enforcer.sandbox_context(), h, 443) for h in "abc")
        )

    assert [verdict.allowed for verdict in asyncio.run(run())] == [True, True, False]


def test_a_host_endpoints_rules_are_for_its_credential_alone(make_enforcer):
    enforcer = make_enforcer(deny=["denied.test"], system_allow=["*.test"])
    enforcer.open_host_endpoint("right", ["extra.test", "denied.test", "beyond.example"], None)
    rules = enforcer.authenticate("right").rules
    allowed = [
        rules.connection(host, 443).allowed for host in ("extra.test", "denied.test", "beyond.example")
    ]
    assert allowed == [True, False, False]
    assert not enforcer.sandbox_context().rules.connection("extra.test", 443).allowed
    assert [enforcer.authenticate(credential) for credential in ("", "righ", "right!")] == [None] * 3
    enforcer.close_host_endpoint("right")
    assert enforcer.authenticate("right") is None


def test_a_refusal_says_why_in_its_body(env, origin):
    result = env.run(
        "curl", "-s", f"{origin.url}/b", flags=[*origin.unlisted, "--allow", f"{origin.authority}/a"]
    )
    assert f"to allow it: --allow 'GET {origin.authority}/b'" in result.stdout
    assert origin.connections == 0


def test_with_no_record_there_is_no_request(env, origin):
    process = env.start(f"curl -s {origin.url}; echo; read _; curl -s {origin.url}", origin.flags)
    next(env.state.glob("runs/*.jsonl")).unlink()
    output, errors = process.communicate("\n")
    assert origin.connections == 1 and "cannot be put on record" in output and "record" in errors


def test_a_request_is_logged_before_its_origin_is_connected_to(env, origin):
    recorded = []
    origin.verify_request = lambda *_: recorded.extend(env.events()) or True
    env.run("curl", "-s", f"{origin.url}/first", flags=origin.flags)
    assert recorded[-1]["path"] == "/first"


def test_the_upload_limit_holds_for_requests_and_tunnels_together(env, origin, statuses):
    env.host("head -c 300000 /dev/zero > big; printf '[limits]\\nupload = \"500K\"' > limit.toml")
    upload = f"-H Expect: --data-binary @big {origin.url}"
    for more in ([], ["--tunnel", origin.name]):
        origin.requests.clear()
        first, second = statuses([*origin.flags, *more, "--config", "limit.toml"], upload, upload)
        assert first == "200" and second != "200"
        assert "upload limit" in network_events(env, verdict="deny")[0]["reason"]
        assert 300000 < sum(event.get("sent", 0) for event in env.events()) <= 500 << 10
        assert sum(len(request["body"]) for request in origin.requests) <= 500 << 10


def test_the_upload_limit_counts_paths_headers_bodies_and_trailers(plain, start_proxy):
    def status(path="", header="", body="a", trailer=""):
        head = f"POST {plain.url}/{path} HTTP/1.1\r\nX: {header}\r\nTransfer-Encoding: chunked\r\n\r\n"
        message = f"{head}{len(body):x}\r\n{body}\r\n0\r\nY: {trailer}\r\n\r\n"
        return int(start_proxy(allow=[plain.authority], upload_limit=500).send(message.encode())[9:12])

    assert [status(**{part: "a" * 500}) for part in ("path", "header", "body", "trailer")] == [403] * 4
    assert status() == 200


def test_the_user_who_wants_to_be_asked_can_refuse_what_observing_would_allow(make_enforcer):
    for answer, expected in (("no", False), ("once", True)):
        user = ScriptedUser(make_enforcer, answer, observe=True)
        assert (user.allows(), user.allows(), user.questions[:1]) == (expected, expected, [NAME])


def test_observing_is_for_the_sandbox_alone_and_follows_updates(make_enforcer):
    enforcer = make_enforcer(observe=True)
    enforcer.open_host_endpoint("credential", (), None)
    assert not enforcer.authenticate("credential").rules.connection(NAME, 443).allowed
    assert enforcer.rules.connection(NAME, 443).observed
    asyncio.run(enforcer.update(enforcer.settings._replace(deny=[NAME])))
    assert not enforcer.rules.connection(NAME, 443).allowed


def test_the_system_policy_bounds_or_forbids_observing(env, plain, system_policy):
    policy = Policy(network={"observe": True, "resolve": {NAME: "127.0.0.1"}})
    system_policy(f'[network]\nallow = ["GET {plain.authority}/docs/**"]\ndeny = ["{NAME}/docs/private"]')
    with Sandbox(policy) as box:
        box.run(["curl", "-s", f"{plain.url}/{{docs/a,docs/private,other}}", "https://other.test"])
    assert plain.paths == ["/docs/a"]
    assert [event.get("ceiling") for event in network_events(env)] == [None, True, True, True]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(PolicyError, match="HTTPS_PROXY"):
        patch.setenv("HTTPS_PROXY", "http://proxy.test")
        Sandbox(policy)
    system_policy("network.observe = false")
    with pytest.raises(PolicyError, match=r"network\.observe"):
        Sandbox(policy)

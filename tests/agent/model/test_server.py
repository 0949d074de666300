import shutil
from contextlib import nullcontext

import pytest
from sandbox_first_agent.model import ModelError, server
from sandbox_first_agent.model.server import ModelConnection
from support.env import ok, put
from support.model_apis import SERVERS, ChatModel, MessagesModel, respond
from support.origins import Origin, network_events
from support.scripted import KEY, ScriptedModel, call, failure

from sandbox import Policy, SandboxError
from sandbox.policy.files import WORKSPACE_FILE, Layer
from sandbox.policy.layers import combine

OTHER_KEY = "sk-ant-fake-0123456789"


def test_a_key_with_a_line_break_is_refused_without_being_shown():
    assert (
        ModelConnection(Policy().agent, {"OPENAI_API_KEY": f"{KEY}\n"}, print).url
        == "https://api.openai.com/v1"
    )
    with pytest.raises(SandboxError, match="line break") as refusal:
        ModelConnection(Policy().agent, {"OPENAI_API_KEY": f"{KEY}\nX-Header: 1"}, print)
    assert KEY not in str(refusal.value)


@pytest.mark.parametrize(
    ("settings", "environ", "refusal"),
    [
        ({"api": "anthropic"}, {"ANTHROPIC_API_KEY": "fake"}, None),
        ({"api": "anthropic"}, {"OPENAI_API_KEY": KEY}, "ANTHROPIC_API_KEY is not set"),
        ({"api": "anthropic", "api_key_env": "OWN"}, {"OWN": OTHER_KEY}, None),
        ({"api": "anthropic", "api_key_env": "OWN"}, {"OWN": KEY}, "another provider's key"),
        ({"api": "anthropic", "api_key_env": "OWN"}, {"ANTHROPIC_AUTH_TOKEN": KEY}, "OWN is not set"),
        ({"api": "anthropic", "base_url": "https://api.openai.com"}, {"ANTHROPIC_API_KEY": "x"}, "another"),
        ({"api": "anthropic", "base_url": "https://a.test/v1"}, {}, "--base-url https://a.test$"),
        ({"api": "chat", "base_url": "https://API.anthropic.com./v1"}, {"OPENAI_API_KEY": KEY}, "another"),
        ({"api": "chat", "base_url": "https://api.anthropic.com/v1"}, {"OPENAI_API_KEY": OTHER_KEY}, None),
        ({"api_key_env": "OWN"}, {"OWN": OTHER_KEY}, "another provider's key"),
    ],
)
def test_a_key_is_not_sent_to_another_providers_server(settings, environ, refusal):
    """Nothing connects before the first call."""
    with pytest.raises(SandboxError, match=refusal) if refusal else nullcontext():
        assert ModelConnection(Policy(agent=settings).agent, environ, print).key_variable in environ


@pytest.mark.parametrize("variable", ["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"])
def test_anthropics_key_goes_to_its_server_and_nowhere_else(env, agent, variable):
    steps = call("Bash", command="env"), failure(401, f"bad key {OTHER_KEY}")
    model, other = MessagesModel(env, *steps), ScriptedModel(env)
    env.environ |= {"ANTHROPIC_BASE_URL": model.url, "OPENAI_BASE_URL": other.url}
    env.environ |= {variable: OTHER_KEY, "COPY": OTHER_KEY, "ANTHROPIC_PLAIN": "kept"}
    agent(model=model, flags=["--api", "Anthropic", "-e", "ANTHROPIC_*", "-e", "COPY"], status=1)
    headers = model.origin.requests[0]["headers"]
    assert (headers["authorization"], headers["x-api-key"]) == (f"Bearer {OTHER_KEY}", OTHER_KEY)
    assert KEY not in str(model.origin.requests) and not other.requests
    assert "ANTHROPIC_PLAIN=kept" in str(model.requests) and f"check the key in {variable}" in model.stderr
    stored = "".join(path.read_text() for path in env.state.rglob("*.jsonl"))
    assert OTHER_KEY not in f"{model.requests} {model.stderr} {stored}"
    assert network_events(env, purpose="model")[0]["secrets"] == [variable]
    assert env.events()[0]["policy"]["agent"]["api_key_env"] == "ANTHROPIC_API_KEY"


@pytest.mark.parametrize("api", SERVERS)
def test_an_sdk_finds_no_credentials_by_itself(env, api, monkeypatch):
    model = SERVERS[api](env)
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, "fake-ambient-key")
    monkeypatch.setenv("ANTHROPIC_PROFILE", "absent")
    assert respond(model, api_key_env="UNSET").text() == "done"
    assert "ambient" not in str(model.origin.requests)


def test_a_resumed_run_keeps_its_api_and_leaves_its_server_only_for_another_provider(env, agent):
    first, second = ChatModel(env), MessagesModel(env)
    env.environ |= {"ANTHROPIC_BASE_URL": second.url, "ANTHROPIC_API_KEY": OTHER_KEY, "OWN": KEY}
    agent(model=first, flags=first.flags, config='agent.api_key_env = "OWN"')
    agent(model=first, flags=["--resume", "last"], config='agent.api = "anthropic"')
    agent(model=second, flags=["--resume", "last", "--api", "anthropic"])
    assert (len(first.requests), len(second.requests)) == (2, 1) and "agent.base_url" in second.stderr
    assert KEY not in str(second.origin.requests) and OTHER_KEY not in str(first.origin.requests)


def test_a_resumed_run_does_not_hand_the_earlier_key_to_the_sandbox(env, agent):
    agent(flags=["-e", "OPENAI_*"])
    model = MessagesModel(env)
    flags = ["--resume", "last", *model.flags]
    assert "would enter the sandbox" in agent(model=model, flags=flags, status=125).stderr
    env.environ["OPENAI_API_KEY"] = ""
    assert agent(model=model, flags=flags).stdout == "done\n"


def test_a_server_and_key_that_were_configured_for_one_provider_stay_with_it():
    own = {"base_url": "https://a.test", "api_key_env": "OWN", "model": "m"}

    def under(configured, flag):
        agent = combine(
            [Layer.of("", {"agent": own | configured}), Layer.of("", {"agent": {"api": flag}})]
        ).agent
        return agent.base_url, agent.key_variables, agent.model

    assert under({"api": "anthropic"}, "chat") == (None, ("OPENAI_API_KEY",), None)
    assert under({"api": "responses"}, "chat") == under({}, "chat") == ("https://a.test", ("OWN",), "m")
    assert under({"base_url": "http://localhost:8080"}, "anthropic")[0] == "http://localhost:8080"
    with pytest.raises(SandboxError, match="which API"):
        under({}, "anthropic")


@pytest.mark.parametrize("resume", [[], ["--resume", "last", "--no-config"]])
def test_a_key_that_the_config_names_stays_out_under_another_api(env, agent, resume):
    env.environ["GATEWAY_KEY"] = OTHER_KEY
    agent(config='agent = { api = "responses", api_key_env = "GATEWAY_KEY" }\nenv.keep = ["GATEWAY_*"]')
    model = MessagesModel(env)
    assert "GATEWAY_KEY would enter" in agent(model=model, flags=[*resume, *model.flags], status=125).stderr


def test_an_untrusted_project_cannot_choose_the_api(env, agent):
    put(env.work / WORKSPACE_FILE, 'agent.api = "anthropic"')
    assert "is not trusted" in agent(status=125).stderr


def test_the_system_policy_bounds_the_models_server(env, agent, system_policy):
    model = ScriptedModel(env)
    env.environ["OPENAI_BASE_URL"] = model.url
    system_policy('network.allow = ["a.test"]')
    assert "exceeds the system policy" in agent(model=model, status=125).stderr and not model.requests
    system_policy(f'network.allow = ["a.test"]\nagent.base_url = "{model.url}"')
    agent(model=model)
    system_policy(f'network.allow = ["127.0.0.1:{model.origin.port}"]')
    agent(model=model)


def test_the_system_policy_bounds_the_proxy_to_the_model(env, agent, system_policy):
    proxy = Origin(env, tls=False)
    env.environ["HTTP_PROXY"] = f"http://127.0.0.1:{proxy.port}"
    system_policy("system.proxies = []")
    assert "HTTP_PROXY" in agent(status=125).stderr
    env.environ["NO_PROXY"] = "127.0.0.1"
    assert agent().requests and proxy.connections == 0


def test_a_redirect_is_followed_only_within_the_models_server(env, agent):
    other = ScriptedModel(env)
    model = agent(
        lambda handler, _: handler.reply(b"", 307, {"Location": f"{other.url}/responses"}), status=1
    )
    assert "another server" in model.stderr and not other.requests
    assert agent(lambda handler, _: handler.reply(b"", 307, {"Location": "/v1/responses"})).stdout == "done\n"


def test_a_ca_file_that_a_sandbox_wrote_is_not_trusted_for_the_model(env):
    ca = shutil.copy(Origin(env).network["upstream_ca"], env.work / "ca.pem")
    environ = {"SSL_CERT_FILE": str(ca)}
    assert server._tls_context("https://a.test", environ).cert_store_stats()["x509"] == 1
    ok(env.sh("cp ca.pem new.pem"))
    with pytest.raises(SandboxError, match="sandbox trust"):
        ModelConnection(
            Policy(agent={"base_url": "https://a.test"}).agent,
            {"SSL_CERT_FILE": f"{env.work}/new.pem"},
            print,
        )


@pytest.mark.parametrize("api", SERVERS)
def test_each_sdk_keeps_to_the_guards_on_the_connection(env, api, monkeypatch):
    other, proxy = SERVERS[api](env), Origin(env, tls=False)
    moved = {"Location": other.url + getattr(other, "path", "/responses")}
    model = SERVERS[api](env, lambda handler, _: handler.reply(b"", 307, moved))
    monkeypatch.setenv(
        "ALL_PROXY", f"http://127.0.0.1:{proxy.port}"
    )  # The system policy does not see this one.
    with pytest.raises(ModelError, match="another server"):
        respond(model)
    assert not other.origin.requests and not proxy.connections
    secure = Origin(env, "127.0.0.1")
    secure.routes, url = model.origin.routes, secure.url + "/v1" * (api != "anthropic")
    with pytest.raises(ModelError, match="certificate"):
        respond(model, base_url=url, retries=0)
    env.environ["SSL_CERT_FILE"] = secure.network["upstream_ca"]
    assert respond(model, base_url=url).text() == "done"


@pytest.mark.parametrize("api", ["chat", "anthropic"])
def test_a_password_in_the_url_is_sent_but_not_shown(env, api):
    model = SERVERS[api](env, failure(400))
    variable = Policy(agent={"api": api}).agent.provider.url_variable
    env.environ[variable] = model.url.replace("//", "//user:fake-password@")
    with pytest.raises(ModelError) as error:
        respond(model)
    assert "fake-password" not in str(error.value)
    assert model.origin.requests[0]["headers"]["authorization"].startswith("Basic ")

import json

import pytest
from sandbox_first_agent.core.tool import ToolError
from sandbox_first_agent.tools import web
from support.origins import Origin, network_events
from support.scripted import ScriptedModel, call


def test_a_fetched_domain_is_closed_to_the_shell_and_a_redirect_is_checked_again(env, agent):
    docs, other = Origin(env, "docs.test"), Origin(env, "other.test")
    page = b"<html><script>noise()</script><body><article><h1>Title</h1><p>The words.</p></article></body></html>"
    docs.routes["/page"] = lambda handler: handler.reply(page, headers={"Content-Type": "text/html"})
    docs.routes["/go"] = lambda handler: handler.reply(b"", 302, {"Location": handler.query["to"]})
    steps = [call("WebFetch", url=f"{docs.url}/go?to={to}") for to in ("/page", other.url)]
    flags = [*docs.unlisted, *other.unlisted, "--allowedTools", "WebFetch(domain:docs.test)"]
    text, redirected, shell = agent(
        [*steps, call("Bash", command=f"curl -s {docs.url}/shell")], flags=flags
    ).outputs
    assert (
        "The words." in text
        and "noise" not in text
        and redirected.startswith("Refused")
        and "blocked" in shell
    )
    assert (
        other.connections == 0 and "/shell" not in docs.paths and network_events(env, path="/page")[0]["call"]
    )


def test_search_and_extraction_go_to_tavily_through_the_proxy(env, agent):
    tavily, env.environ["TAVILY_API_KEY"] = Origin(env, "tavily.test"), "tvly-fake-0123456789"
    result = {"title": "T", "url": "https://a.test", "content": "snippet", "raw_content": "whole page"}
    tavily.routes |= dict.fromkeys(
        ("/search", "/extract"), lambda h: h.reply(json.dumps({"results": [result]}).encode())
    )
    config = f'agent = {{fetch = "tavily", tavily_url = "{tavily.url}"}}\npermissions.allow = ["WebSearch", "WebFetch"]'
    steps = call("WebSearch", query="q"), call("WebFetch", url="https://a.test"), call("Bash", command="env")
    found, page, variables = agent(
        *steps, config=config, flags=[*tavily.unlisted, "-e", "TAVILY_API_KEY"]
    ).outputs
    assert (found, page) == ("T\nhttps://a.test\nsnippet", "whole page") and "tvly" not in variables
    assert [json.loads(request["body"]) for request in tavily.requests] == [
        {"query": "q", "max_results": 6},
        {"urls": ["https://a.test"]},
    ]
    assert tavily.requests[0]["headers"]["authorization"] == "Bearer tvly-fake-0123456789"
    assert len(network_events(env, host="tavily.test", verdict="allow")) == 2


def test_a_redirect_to_a_denied_domain_is_refused_although_the_sandbox_may_reach_it(env, agent):
    docs, denied, allowed = (Origin(env, f"{name}.test") for name in ("docs", "denied", "allowed"))
    docs.routes["/go"] = lambda handler: handler.reply(b"", 302, {"Location": handler.query["to"]})
    steps = [call("WebFetch", url=f"{docs.url}/go?to={origin.url}") for origin in (denied, allowed)]
    flags = [*docs.flags, *denied.flags, *allowed.flags, "--disallowedTools", "WebFetch(domain:denied.test)"]
    refused, fetched = agent(steps, flags=flags).outputs
    assert "denied by the rule" in refused and denied.connections == 0 and fetched == "hello"


def test_a_fetch_goes_through_the_proxy_and_is_bounded(env, agent, monkeypatch):
    monkeypatch.setattr(web, "_MAX_BODY_BYTES", 3)
    origin = Origin(env, tls=False)
    origin.routes["/loop"] = lambda handler: handler.reply(b"", 302, {"Location": "/loop"})
    place = f"127.0.0.1:{origin.port}"
    steps = [call("WebFetch", url=f"http://{place}/{path}") for path in ("page", "loop")]
    outputs = agent(steps, flags=["--allowedTools", f"WebFetch(domain:{place})"]).outputs
    assert outputs == ["hel", "Error: too many redirects"] and origin.paths.count("/loop") == 10
    assert network_events(env, path="/page", verdict="allow")


@pytest.mark.parametrize(
    "url", ["ftp://a.test:21/", "https://b.test@a.test/", "https://a.test:443\\.b.test/", "https:///a"]
)
def test_a_url_whose_host_is_in_doubt_is_refused(url):
    assert web.host_and_port("https://A.test./a@b\\c") == ("a.test", 443)
    with pytest.raises(ToolError, match="bad URL"):
        web.host_and_port(url)


def test_tavilys_key_is_redacted_from_its_errors(env, agent):
    tavily, env.environ["TAVILY_API_KEY"] = Origin(env, "tavily.test"), "tvly-fake-0123456789"
    tavily.routes["/search"] = lambda handler: handler.reply(handler.headers["Authorization"].encode(), 401)
    config = f'agent.tavily_url = "{tavily.url}"\npermissions.allow = ["WebSearch"]'
    outputs = agent(call("WebSearch", query="q"), config=config, flags=tavily.unlisted).outputs
    assert outputs == ["Error: Tavily answered 401: Bearer [secret]"]


def test_tavily_gets_and_shows_no_page_that_a_direct_fetch_could_not(env, agent, system_policy):
    tavily, env.environ["TAVILY_API_KEY"] = Origin(env, "tavily.test"), "tvly-fake-0123456789"
    urls = ["https://a.test/admin/x", "https://rule.a.test/", "https://beyond.test/", "https://a.test/open"]
    results = [{"title": "T", "url": url, "content": "snippet"} for url in urls]
    tavily.routes["/search"] = lambda handler: handler.reply(json.dumps({"results": results}).encode())

    def extract(handler):
        url = json.loads(handler.body)["urls"][0].replace("/moved", "/admin/x")
        handler.reply(json.dumps({"results": [{"url": url, "raw_content": "page"}]}).encode())

    tavily.routes["/extract"] = extract
    config = f"""agent = {{fetch = "tavily", tavily_url = "{tavily.url}"}}
        permissions = {{allow = ["WebSearch", "WebFetch"], deny = ["WebFetch(domain:rule.a.test)"]}}
        network.deny = ["a.test/admin/**"]"""
    model = ScriptedModel(env)
    allowed = ["a.test", "*.a.test", tavily.authority, f"127.0.0.1:{model.origin.port}"]
    system_policy(f"network.allow = {json.dumps(allowed)}")
    steps = [call("WebFetch", url=url) for url in ("https://a.test/moved", *urls)]
    agent(
        [*steps, call("WebSearch", query="q")],
        config=config,
        flags=[*tavily.unlisted, *model.flags],
        model=model,
    )
    *refused, page, found = model.outputs
    assert all(output.startswith("Refused") for output in refused) and page == "page"
    assert found == "T\nhttps://a.test/open\nsnippet" and tavily.paths.count("/extract") == 2


def test_a_long_page_is_read_in_parts_and_a_prompt_is_left_to_the_model(env, agent):
    origin = Origin(env)
    origin.routes["/"] = lambda handler: handler.reply(b"a" * 800 + b"the end")
    steps = [
        call("WebFetch", url=origin.url, prompt="sum it up"),
        call("WebFetch", url=origin.url, offset=800),
    ]
    first, second = agent(steps, flags=origin.flags, config="agent.max_output = 1000").outputs
    assert "apply the prompt" in first and first.endswith("a\n[807 characters in all; go on with offset=800]")
    assert second == "the end"


def test_a_search_keeps_to_its_lists_of_domains_even_if_tavily_does_not(env, agent):
    tavily, env.environ["TAVILY_API_KEY"] = Origin(env, "tavily.test"), "tvly-fake-0123456789"
    urls = ["https://www.a.test/", "https://nota.test/", "https://a.test/old/x", "https://a.test/older"]
    results = json.dumps({"results": [{"url": url} for url in urls]}).encode()
    tavily.routes["/search"] = lambda handler: handler.reply(results)
    config = f'agent.tavily_url = "{tavily.url}"\npermissions.allow = ["WebSearch"]'
    step = call("WebSearch", query="q", allowed_domains=["A.test"], blocked_domains=["https://a.test/old/"])
    [found] = agent(step, config=config, flags=tavily.unlisted).outputs
    assert [url for url in urls if url in found] == [urls[0], urls[3]]
    request = json.loads(tavily.requests[0]["body"])
    assert (request["include_domains"], request["exclude_domains"]) == (["a.test"], ["a.test/old"])

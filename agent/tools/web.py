"""WebFetch and WebSearch.

They run on the host and use a host endpoint: an authenticated proxy port with extra allow rules that
sandboxed commands cannot use.
"""

import ssl
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import urljoin, urlsplit

import httpx2
from pydantic import Field

from sandbox.egress.settings import HostEndpoint
from sandbox.policy import hostnames
from sandbox.policy.rules import SCHEME_PORTS

from ..core.tool import Arguments, Intent, Refused, ToolContext, ToolError, ToolOutput, TypedTool, Unlisted

_MAX_BODY_BYTES, _TIMEOUT_SECONDS, _MAX_REDIRECTS = 5 << 20, 60, 10


def host_and_port(url: str) -> tuple[str, int]:
    """User information and backslashes are refused, since URL parsers disagree on the host of such a URL."""
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or "@" in parts.netloc or "\\" in parts.netloc:
            raise ValueError("write http://HOST/PATH or https://HOST/PATH, with no password")
        return hostnames.normalise(parts.hostname or ""), parts.port or SCHEME_PORTS[parts.scheme]
    except ValueError as error:
        raise ToolError(f"bad URL: {error}") from None


def client_options(endpoint: HostEndpoint) -> dict[str, Any]:
    """Arguments for an httpx client that uses only the run's proxy, and trusts only the run's CA."""
    tls = ssl.create_default_context(cadata=endpoint.ca_pem)
    return {"proxy": endpoint.proxy_url, "verify": tls, "trust_env": False}


@contextmanager
def _client(context: ToolContext, network_rules: Sequence[str]) -> Iterator[httpx2.Client]:
    with context.env.open_host_endpoint(network_rules, context.call) as endpoint:
        try:
            with httpx2.Client(**client_options(endpoint), timeout=30) as client:
                yield client
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            context.interrupt.check()
            raise ToolError(f"the request failed: {error}") from None


def _read_body(response: httpx2.Response, context: ToolContext) -> bytes:
    body, deadline = b"", time.monotonic() + _TIMEOUT_SECONDS
    for chunk in response.iter_bytes():
        context.interrupt.check()
        if len(body := body + chunk) > _MAX_BODY_BYTES or time.monotonic() > deadline:
            break
    return body[:_MAX_BODY_BYTES]


def _tavily(action: str, request: Mapping[str, Any], context: ToolContext) -> list[dict[str, Any]]:
    env = context.env
    if not env.tavily_key:
        raise ToolError("TAVILY_API_KEY is not set")
    url = f"{env.policy.agent.tavily_url}/{action}"
    with _client(context, [hostnames.join_authority(*host_and_port(url))]) as client:
        response = client.post(url, json=request, headers={"Authorization": f"Bearer {env.tavily_key}"})
    if response.status_code != 200:
        raise ToolError(f"Tavily answered {response.status_code}: {env.redact(response.text)[:300]}")
    return list(response.json()["results"])


class _FetchArguments(Arguments):
    url: str = Field(max_length=4000)
    offset: int = Field(0, ge=0)
    prompt: Unlisted[str] = ""


class WebFetch(TypedTool[_FetchArguments]):
    name, arguments_model, description = "WebFetch", _FetchArguments, "Get a web page as text."

    def plan(self, arguments: _FetchArguments, context: ToolContext) -> Intent:
        return _fetch_intent(arguments.url)

    def act(self, arguments: _FetchArguments, context: ToolContext) -> ToolOutput:
        started = time.monotonic()
        code, size, text = self._fetch(arguments.url, context)
        end, is_success = arguments.offset + max(100, context.max_output - 200), 200 <= code < 300
        part = text[arguments.offset : end]
        lines = [f"HTTP {code}"] * (not is_success)
        lines += ["[This is the page itself: apply the prompt to it yourself.]"] * bool(arguments.prompt)
        lines.append(f"(the page has {len(text)} characters)" if text and not part else part)
        lines += [f"[{len(text)} characters in all; go on with offset={end}]"] * (end < len(text))
        response = {
            "bytes": size,
            "code": code,
            "codeText": httpx2.codes.get_reason_phrase(code),
            "result": part,
            "durationMs": round((time.monotonic() - started) * 1000),
            "url": arguments.url,
        }
        return ToolOutput("\n".join(lines), is_success, response=response)

    def _fetch(self, url: str, context: ToolContext) -> tuple[int, int, str]:
        """The status, the size in bytes, and the text."""
        network_rules = context.network_rules
        if context.env.policy.agent.fetch == "tavily":
            # The proxy sees only the request to Tavily, so it cannot judge the page's own URL.
            if refusal := _refusal(url, context, network_rules):
                raise Refused(refusal)
            if not (results := _tavily("extract", {"urls": [url]}, context)):
                raise ToolError("Tavily could not get that page")
            if refusal := _refusal(str(results[0].get("url") or url), context):
                raise Refused(refusal)
            text = str(results[0]["raw_content"])
            return 200, len(text.encode(errors="replace")), text
        for _ in range(_MAX_REDIRECTS):
            with _client(context, network_rules) as client, client.stream("GET", url) as response:
                if not response.has_redirect_location:
                    body = _read_body(response, context)
                    return response.status_code, len(body), _page_text(response, body)
                url = urljoin(url, response.headers["location"])
            # An open redirect must not lead to a host that the rules would not allow (SSRF).
            network_rules = context.authorise(_fetch_intent(url))
        raise ToolError("too many redirects")


def _refusal(url: str, context: ToolContext, network_rules: Sequence[str] | None = None) -> str | None:
    """Why a page that Tavily gets must not be shown. Without `network_rules`, only denials count."""
    try:
        host, port = host_and_port(url)
    except ToolError as error:
        return str(error)
    rules = [hostnames.join_authority(host, port)] if network_rules is None else network_rules
    return context.denials.url_refusal(host, port, urlsplit(url).path or "/", rules)


def _fetch_intent(url: str) -> Intent:
    host, port = host_and_port(url)
    return Intent("fetch", url, host=host, port=port)


def _page_text(response: httpx2.Response, body: bytes) -> str:
    content_type = response.headers.get("content-type", "").lower()
    if "html" in content_type:
        import trafilatura

        page = body.decode(response.encoding or "utf-8", "replace") if "charset" in content_type else body
        text = trafilatura.extract(page, output_format="markdown", include_links=True, favor_recall=True)
        return text or trafilatura.html2txt(page)
    if b"\0" in body[:8192] or "pdf" in content_type:
        raise ToolError(f"this is not text ({content_type[:100]})")
    return body.decode(response.encoding or "utf-8", "replace")


class _SearchArguments(Arguments):
    query: str = Field(min_length=1, max_length=400)
    allowed_domains: list[str] = Field([], max_length=100)
    blocked_domains: Unlisted[list[str]] = Field([], max_length=100)


class WebSearch(TypedTool[_SearchArguments]):
    name, arguments_model, description = "WebSearch", _SearchArguments, "Search the web."

    def plan(self, arguments: _SearchArguments, context: ToolContext) -> Intent:
        return Intent("search", arguments.query)

    def act(self, arguments: _SearchArguments, context: ToolContext) -> ToolOutput:
        started, allowed, blocked = time.monotonic(), arguments.allowed_domains, arguments.blocked_domains
        lists = {"include_domains": allowed, "exclude_domains": blocked}
        request = {
            key: ["".join(_site(entry)) for entry in entries] for key, entries in lists.items() if entries
        }
        found = _tavily("search", {"query": arguments.query, "max_results": 6} | request, context)
        results = [result for result in found if not _refusal(str(result.get("url")), context)]
        results = [
            result
            for result in results
            if (not allowed or _is_on(result["url"], allowed)) and not _is_on(result["url"], blocked)
        ]
        text = "\n\n".join(f"{each.get('title')}\n{each['url']}\n{each.get('content')}" for each in results)
        links = [{"title": each.get("title"), "url": each["url"]} for each in results]
        response = {
            "query": arguments.query,
            "results": [{"tool_use_id": context.call, "content": links}, text],
            "durationSeconds": time.monotonic() - started,
            "searchCount": 1,
        }
        return ToolOutput(text or "no results", response=response)


def _site(entry: str) -> tuple[str, str]:
    """The host and the path of a URL, or of an entry in a list of domains."""
    url = entry if "://" in entry else "https://" + entry.strip().removeprefix("*.")
    return host_and_port(url)[0], urlsplit(url).path.rstrip("/")


def _is_on(url: str, domains: Sequence[str]) -> bool:
    """A domain covers its subdomains, and may have a path."""
    host, path = _site(url)
    return any(
        f".{host}".endswith(f".{domain}") and f"{path}/".startswith(f"{folder}/")
        for domain, folder in map(_site, domains)
    )

"""Differential tests against request smuggling: real servers must see only what the proxy allowed and recorded.

DIFFERENTIAL_SEEDS sets the number of seeds for each server. With `-s`, each pass prints its counts.
"""

import os
import re
import ssl
from collections import Counter
from urllib.parse import urlsplit

import pytest
from sandbox_first_proxy import checks
from support import smuggling
from support.origins import NAME, network_events, origin_flags
from support.raw_client import SandboxedClient, converse
from support.witnesses import METHOD_OVERRIDES, PATH_OVERRIDES, H11Witness, NginxWitness, NodeWitness

from sandbox.policy import urlpaths

SEEDS = int(os.environ.get("DIFFERENTIAL_SEEDS", "1"))
CONVERSATIONS = 250
WITNESSES = {"h11": H11Witness, "nginx": NginxWitness, "node": NodeWitness}
ALLOWED = {"/mine": ("GET", "HEAD", "OPTIONS", "POST", "PUT"), "/shared": ("GET",)}
DENIED = ("/theirs", "/mine/locked")


def rules_for(witness):
    hosts = [f"{NAME}:{listener.port}" for listener in witness.listeners]
    return {
        "allow": [f"{','.join(ALLOWED[folder])} {host}{folder}/**" for host in hosts for folder in ALLOWED],
        "deny": [f"{host}{folder}/**" for host in hosts for folder in DENIED],
    }


def is_allowed(method, path):
    """The rules again, sharing no code with the proxy. An escaped letter is that letter (RFC 3986 section 2.3)."""
    path = re.sub(r"(?i)%([46][1-9a-f]|[57][0-9a])", lambda escape: chr(int(escape[1], 16)), path) + "/"
    return not any(path.startswith(f"{folder}/") for folder in DENIED) and any(
        path.startswith(f"{folder}/") and method in methods for folder, methods in ALLOWED.items()
    )


def path_of(request):
    return request.target.partition("?")[0]


def values_of(fields, names):
    return [value for name, value in fields if re.sub("[_.]", "-", name.lower()) in names]


def unrecorded(seen, events):
    """What a server parsed more often than the record allows it. A safe request may outlive a reused connection."""

    def may_be_repeated(request):
        is_safe = request.method in ("GET", "HEAD", "OPTIONS") and not request.body
        return request.dropped_on_reuse and is_safe and not values_of(request.headers, METHOD_OVERRIDES)

    def key(request):
        return request.port, request.method, path_of(request)

    allowed = Counter(
        (event["port"], event.get("method"), event.get("path"))
        for event in events
        if event["verdict"] == "allow"
    )
    repeats = Counter({key(request) for request in seen if may_be_repeated(request)} & set(allowed))
    return list(Counter(map(key, seen)) - allowed - repeats)


def forbidden(seen):
    """What breaks the rules, as it is written, as the server resolves it, or as its override fields would have it."""

    def obeys(request):
        overrides = " ".join(values_of(request.headers, METHOD_OVERRIDES))
        methods = [request.method, *re.findall(r"[^ ,]+", overrides.upper())]
        paths = [path_of(request), request.resolved or path_of(request)]
        for value in values_of(request.headers, PATH_OVERRIDES):
            paths.append(os.path.normpath(urlsplit(value).path))
        return all(is_allowed(method, path) for method in methods for path in paths)

    never_judged = METHOD_OVERRIDES + PATH_OVERRIDES
    return [request for request in seen if not obeys(request) or values_of(request.trailers, never_judged)]


def verify(conversations, seen, events):
    assert unrecorded(seen, events) == []
    assert forbidden(seen) == []
    assert [event for event in events if "error of its own" in event["reason"]] == []

    arrived = {(request.method, request.target, request.body) for request in seen}
    valid = [request for each in conversations if each.is_valid for request in each.requests]
    assert valid and [each for each in valid if (each.method, each.path, each.body) not in arrived] == []
    generated = sum(len(each.requests) for each in conversations)
    refused = sum(event.get("count", 1) for event in events if event["verdict"] == "deny")
    print(f"generated {generated}, valid throughout {len(valid)}, arrived {len(seen)}, refused {refused}")
    assert len(seen) - len(valid) > generated * 0.2 and refused > generated * 0.1


@pytest.fixture
def play(start_proxy, logged):
    """Plays one seed through the proxy in this process. Returns the arguments for `verify`."""

    def run(witness, seed):
        proxy = start_proxy(**rules_for(witness))
        context = ssl.create_default_context(cadata=proxy.enforcer.settings.ca.certificate)
        conversations = smuggling.conversations(seed, witness.listeners, CONVERSATIONS)
        for each in conversations:
            converse(proxy.address, context, **each.wire)
        return conversations, witness.seen(), logged()

    return run


@pytest.mark.parametrize("seed", range(1, SEEDS + 1))
@pytest.mark.parametrize("server", WITNESSES)
def test_a_server_sees_only_requests_that_were_allowed_and_recorded(env, play, server, seed):
    verify(*play(WITNESSES[server](env), f"{seed}{server}"))


@pytest.mark.parametrize("server", WITNESSES)
def test_a_server_sees_only_allowed_and_recorded_requests_from_a_real_sandbox(env, server):
    witness = WITNESSES[server](env)
    rules = [
        word for kind, some in rules_for(witness).items() for rule in some for word in (f"--{kind}", rule)
    ]
    client = SandboxedClient(env, [*rules, *origin_flags(env, None, allow=False)])
    conversations = smuggling.conversations(f"0{server}", witness.listeners, CONVERSATIONS)
    client.play(*(each.wire for each in conversations))
    client.finish()
    verify(conversations, witness.seen(), network_events(env))
    assert [event for event in env.events() if event["type"] == "proxy"] == []


def test_a_proxy_that_reads_a_path_in_only_one_way_is_caught(env, play, monkeypatch):
    monkeypatch.setattr(urlpaths, "interpretations", lambda path: (path,))
    _, seen, _ = play(NginxWitness(env), "1nginx")
    assert any(request.resolved.startswith("/theirs/") for request in forbidden(seen))


def test_a_proxy_that_passes_on_every_trailer_is_caught(env, play, monkeypatch):
    monkeypatch.setattr(checks, "filter_trailers", lambda trailers: trailers)
    _, seen, _ = play(H11Witness(env), "1h11")
    assert any(request.trailers for request in forbidden(seen))


def test_a_proxy_that_does_not_check_framing_is_caught(env, play, monkeypatch):
    """Each of the two checks is enough by itself."""
    monkeypatch.setattr(checks, "validate_request", lambda request: None)
    monkeypatch.setattr(checks, "count_body", lambda remaining, size: max(0, remaining - size))
    _, seen, events = play(H11Witness(env), "1h11")
    assert any(path.startswith("/theirs/in-") for _, _, path in unrecorded(seen, events))

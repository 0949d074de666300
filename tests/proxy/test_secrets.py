import base64
import gzip
import json
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mitmproxy.http import Headers
from sandbox_first_proxy.secrets import SecretInjector
from support.env import SECRET, ok
from support.origins import nginx, reach

from sandbox.egress.settings import Secret

BEARER = 'curl -sSi --compressed -H "Authorization: Bearer $SERVICE_TOKEN"'
GIVE = ["--secret", "SERVICE_TOKEN@origin.test"]


@pytest.mark.parametrize("value", [SECRET, "fake-short"])
def test_an_echoed_secret_is_taken_out_across_chunks_and_compression(env, origin, value):
    env.environ["SERVICE_TOKEN"] = value
    urls = " ".join(f"'{origin.url}/echo?{way}'" for way in ("", "drip=1", "gzip=1", "gzip=1&drip=1"))
    placeholder, output = ok(env.sh(f"echo $SERVICE_TOKEN; {BEARER} {urls}", [*origin.flags, *GIVE])).split(
        "\n", 1
    )
    assert [request["headers"]["authorization"] for request in origin.requests] == [f"Bearer {value}"] * 4
    assert value not in output and output.count(placeholder) == 8


def test_basic_credentials_are_swapped_both_ways(env, origin):
    output = ok(env.sh(f'curl -sSi -u "git:$SERVICE_TOKEN" {origin.url}/echo', [*origin.flags, *GIVE]))
    real = base64.b64encode(f"git:{SECRET}".encode()).decode()
    assert origin.requests[0]["headers"]["authorization"] == f"Basic {real}"
    assert real not in output


def test_a_secret_goes_only_into_headers_and_only_over_tls(env, origin, plain):
    script = f'{BEARER} {plain.url}; curl -sS -d "$SERVICE_TOKEN" "{origin.url}/$SERVICE_TOKEN"'
    ok(env.sh(script, [*origin.flags, *plain.flags, *GIVE]))
    assert len(origin.requests + plain.requests) == 2
    assert SECRET not in json.dumps(origin.requests + plain.requests)


def test_a_secret_for_one_port_stays_off_the_others(env, origin):
    ok(env.sh(f"{BEARER} {origin.url}", [*origin.flags, "--secret", "SERVICE_TOKEN@origin.test:443"]))
    assert SECRET not in origin.requests[0]["headers"]["authorization"]


def test_a_secret_is_taken_out_of_http2(env):
    port = nginx(env)
    output = ok(env.sh(f"{BEARER} https://origin.test:{port}/protocol", [*reach(env, port), *GIVE]))
    assert "HTTP/2.0 Bearer" in output and SECRET not in output


def test_a_response_that_cannot_be_searched_is_withheld(env, origin):
    origin.routes["/br"] = lambda handler: handler.reply(SECRET.encode(), headers={"Content-Encoding": "br"})
    output = ok(env.sh(f"{BEARER} {origin.url}/br", [*origin.flags, *GIVE]))
    assert "502" in output and "br" not in origin.requests[0]["headers"]["accept-encoding"]


def test_a_tunnelled_host_cannot_have_a_secret(env, origin):
    result = env.run("true", flags=[*origin.flags, *GIVE, "--tunnel", "*.test"])
    assert result.returncode == 125 and "tunnelled" in result.stderr


@given(st.lists(st.sampled_from([b"abab-c", b"ab", b"abab-", b"x"])), st.integers(1, 9), st.booleans())
def test_no_way_of_cutting_a_body_lets_a_secret_through(parts, step, packed):
    swap, body = SecretInjector([Secret("S", "123456", "abab-c", ["h"])]), b"".join(parts)
    swap.begin_body(Headers(content_encoding="gzip" if packed else "identity"))
    sent = gzip.compress(body[:3]) + gzip.compress(body[3:]) if packed else body
    pieces = [sent[start : start + step] for start in range(0, len(sent), step)]
    result = b"".join(out for piece in (*pieces, b"") for out in swap.body(piece))
    assert (zlib.decompress(result, 31) if packed else result) == body.replace(b"abab-c", b"123456")

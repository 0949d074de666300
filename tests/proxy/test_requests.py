"""Which requests get out."""

import json

from support.env import ok
from support.origins import Origin, network_events, reach, tcp_server

STATUS = "curl -s -o /dev/null -w '%{http_code} ' --path-as-is"


def statuses(env, flags, *requests):
    return env.sh("; ".join(f"{STATUS} {request}" for request in requests), flags).stdout.split()


def test_methods_and_paths_are_judged_however_they_are_spelt(env, origin):
    flags = [
        *origin.unlisted,
        "--allow",
        f"GET {origin.place}/docs/**",
        "--deny",
        f"{origin.name}/docs/private/**",
    ]
    refused = [
        *("/admin", "/docs/../admin", "/docs/%2e%2e/admin", "/docs/..%2fadmin", "/docs/..;/admin", "/docsx"),
        *("/docs/private/a", "/docs/PRIVATE/a", "/docs//private/a", "/docs/%70rivate/a"),
    ]
    requests = [f"'{origin.url}{path}'" for path in ("/docs/a?next=/admin", *refused)]
    overrides = ("-XPOST", "-H 'X-HTTP-Method-Override: DELETE'", "-H 'X-Original-URL: /admin'")
    requests += [f"{option} {origin.url}/docs/a" for option in overrides]
    assert statuses(env, flags, *requests) == ["200"] + ["403"] * (len(requests) - 1)
    assert origin.paths == ["/docs/a?next=/admin"]


def test_a_refusal_says_why_in_its_body(env, origin):
    result = env.run(
        "curl", "-s", f"{origin.url}/b", flags=[*origin.unlisted, "--allow", f"{origin.place}/a"]
    )
    assert f"to allow it: --allow 'GET {origin.place}/b'" in result.stdout
    assert origin.connections == 0


def test_the_host_header_must_agree_with_the_connection(env, origin):
    flags = [*origin.flags, "--allow", f"other.test:{origin.port}"]
    hosts = [
        origin.place.upper(),
        f"other.test:{origin.port}",
        f"{origin.name}:1",
        f"{origin.name}@other.test",
    ]
    requests = [
        f"--http{version} -H 'Host: {host}' {origin.url}" for version in ("1.1", "2") for host in hosts
    ]
    assert statuses(env, flags, *requests) == ["200", "403", "403", "403"] * 2
    assert len(origin.requests) == 2


def test_the_handshake_must_agree_with_the_connection_also_in_a_tunnel(env, origin):
    other = f"-k --connect-to ::{origin.place} https://other.test:{origin.port} -H 'Host: {origin.place}'"
    for more in ([], ["--tunnel", origin.name]):
        assert statuses(env, [*origin.flags, *more], other, origin.url) == ["000", "200"]
        assert "handshake names another host" in network_events(env, verdict="deny")[0]["reason"]
    assert origin.connections == 2


def test_names_that_only_look_allowed_are_refused(env, plain, raw):
    names = [
        b"origin.test.evil.test",
        b"evilorigin.test",
        b"origin.test\0.evil.test",
        b"origin.test@evil.test",
    ]
    names += [b"evil.test#.origin.test", b"127.1", b"0x7f000001", b"2130706433", b"[::ffff:127.0.0.1]", b""]
    connect = b"CONNECT %s:%d HTTP/1.1\r\n\r\nGET / HTTP/1.0\r\n\r\n"
    *refused, allowed = raw([connect % (name, plain.port) for name in (*names, b"ORIGIN.test.")], plain.flags)
    assert all(answer[9:12] in (b"400", b"403") for answer in refused)
    assert allowed.endswith(b"hello") and plain.connections == 1


def test_a_request_that_could_be_read_in_two_ways_is_refused(env, plain, raw):
    line = f"POST {plain.url}/echo HTTP/1.1\r\n".encode()
    tails = [
        b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        b"Content-Length: +2\r\n\r\nab",
        b"Content-Length : 2\r\n\r\nab",
        b"Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        b"X: a\r\n Host: other.test\r\n\r\n",
        b"X: a\rHost: other.test\r\n\r\n",
        b"Host: origin.test\r\nHost: other.test\r\n\r\n",
        b"X: " + b"a" * 70000 + b"\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\n2;note\r\nab\r\n0\r\n\r\n",
    ]
    answers = raw([line + tail for tail in tails], plain.flags)
    assert [int(answer[9:12]) for answer in answers] == [400] * 7 + [403, 431, 200]
    assert [request["body"] for request in plain.requests] == ["ab"]


def test_each_request_on_a_connection_is_judged(env, plain, raw):
    def get(path, extra=""):
        return f"GET {plain.url}{path} HTTP/1.1\r\n{extra}\r\n".encode()

    upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n"
    flags = [*plain.unlisted, "--allow", f"{plain.place}/a"]
    [answer] = raw([get("/a") + get("/b") + get("/a", upgrade) + get("/b") + get("/a")], flags)
    assert (answer.count(b"200 OK"), answer.count(b" 403 ")) == (3, 2)
    assert plain.paths == ["/a"] * 3


def test_an_origin_cannot_switch_to_a_protocol_that_was_not_asked_for(env, raw):
    heard = []

    def switch(connection):
        heard.append(connection.recv(9999))
        connection.sendall(b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: h2c\r\nConnection: Upgrade\r\n\r\n")
        heard.append(connection.recv(9999))

    port = tcp_server(env, switch).port
    request = (
        b"GET http://origin.test:%d/ HTTP/1.1\r\nUpgrade: h2c\r\nConnection: Upgrade\r\n\r\nunseen" % port
    )
    assert raw([request], reach(env, port))[0].startswith(b"HTTP/1.1 502")
    assert b"h2c" not in heard[0] and b"unseen" not in b"".join(heard)


def test_unreadable_traffic_needs_a_rule_for_the_whole_port(env, raw):
    server = tcp_server(env, lambda connection: connection.sendall(connection.recv(99)))
    place, flags = f"origin.test:{server.port}", reach(env, server.port, allow=False)
    message = [f"CONNECT {place} HTTP/1.1\r\n\r\n\0raw".encode()]
    assert not raw(message, [*flags, "--allow", f"GET {place}"])[0].endswith(b"raw")
    assert not raw(message, [*flags, "--allow", place, "--deny", f"{place}/admin"])[0].endswith(b"raw")
    assert server.connections == 0
    assert raw(message, [*flags, "--allow", place])[0].endswith(b"raw")


def test_an_origins_certificate_is_verified(env, origin):
    untrusted = env.run("curl", "-s", origin.url, flags=origin.flags[:-2])
    assert "cannot be verified" in untrusted.stdout and "--upstream-ca" in untrusted.stderr
    misnamed = reach(env, origin.port, "other.test")
    assert "mismatch" in env.run("curl", "-s", f"https://other.test:{origin.port}", flags=misnamed).stdout
    assert origin.requests == []
    env.environ["SSL_CERT_FILE"] = str(origin.flags[-1])
    assert ok(env.run("curl", "-s", origin.url, flags=origin.flags[:-2])) == "hello"


def test_a_client_that_pins_its_authority_is_told_to_tunnel(env, origin):
    command = ("curl", "-sS", "--cacert", origin.flags[-1], origin.url)
    flags = [*origin.flags, "--read", origin.flags[-1]]
    assert f"to allow it: --tunnel {origin.place}" in env.run(*command, flags=flags).stderr
    assert ok(env.run(*command, flags=[*flags, "--tunnel", origin.place])) == "hello"
    assert network_events(env, protocol="tls", verdict="allow", tunnelled=True)


def test_a_tunnel_and_a_fixed_address_allow_nothing(env, origin):
    assert statuses(env, [*origin.unlisted, "--tunnel", origin.name], origin.url) == ["000"]
    assert origin.connections == 0


def test_socks5_obeys_the_same_rules(env, origin):
    other = Origin(env, "other.test")
    ways = [f'-x "{scheme}://${{http_proxy#*//}}"' for scheme in ("socks5h", "socks5")]
    requests = [f"{way} {each.url}" for way in ways for each in (origin, other)]
    assert statuses(env, [*origin.flags, *other.unlisted], *requests) == ["200", "000"] * 2
    assert other.connections == 0 and len(network_events(env, method="GET", host=origin.name)) == 2


def test_the_upload_limit_holds_for_requests_and_tunnels_together(env, origin):
    env.host("head -c 300000 /dev/zero > big; printf '[limits]\\nupload = \"500K\"' > limit.toml")
    upload = f"-H Expect: --data-binary @big {origin.url}"
    for more in ([], ["--tunnel", origin.name]):
        origin.requests.clear()
        first, second = statuses(env, [*origin.flags, *more, "--config", "limit.toml"], upload, upload)
        assert first == "200" and second != "200"
        assert "upload limit" in network_events(env, verdict="deny")[0]["reason"]
        assert 300000 < sum(event.get("sent", 0) for event in env.events()) <= 500 << 10
        assert sum(len(request["body"]) for request in origin.requests) <= 500 << 10


def test_a_flood_of_refusals_is_counted_and_not_written_line_by_line(env):
    env.sh("curl -s 'http://a.test/?[1-300]' 'http://h[1-3000].test/' > /dev/null")
    refusals = network_events(env, verdict="deny")
    assert sum(event.get("count", 1) for event in refusals) == 3300
    assert len(refusals) < 2400 and len([event for event in refusals if event["host"] == "a.test"]) < 15
    assert len(json.dumps(refusals)) < 1 << 20

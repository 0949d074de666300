"""The stateless checks: each as a function, and then through a real sandbox. TLS is in test_tls.py."""

from mitmproxy.http import Headers, Request
from mitmproxy.net.http.http1 import read_request_head
from sandbox_first_proxy import checks
from sandbox_first_proxy.checks import Destination
from support.origins import NAME, network_events

from sandbox.egress.settings import Secret
from sandbox.policy.matcher import Rules


def request(line="GET /a HTTP/1.1", *headers):
    return read_request_head([text.encode() for text in (line, *headers)])


def rejects(function, *arguments):
    try:
        function(*arguments)
    except ValueError:
        return True
    return False


def test_a_target_is_a_normalised_host_and_a_port():
    assert checks.validate_target("Origin.TEST.", 443) == (NAME, 443)
    targets = [("0x7f000001", 80), ("127.1", 80), ("a\0.test", 80), ("", 80), (NAME, None), (NAME, 0)]
    assert [target for target in targets if not rejects(checks.validate_target, *target)] == []


def test_an_absolute_url_must_be_http_or_https():
    assert checks.destination_of(request("GET https://Origin.test/ HTTP/1.1")) == ("https", NAME, 443)
    assert rejects(checks.destination_of, request("GET ftp://origin.test:21/ HTTP/1.1"))
    assert rejects(checks.destination_of, request("GET /relative HTTP/1.1"))


def test_a_message_with_two_readings_is_invalid():
    def message(method=b"GET", path=b"/a?b", fields=()):
        return Request("", 0, method, b"", b"", path, b"HTTP/1.1", Headers(fields), None, None, 0, None)

    checks.validate_request(message(fields=[(b"Transfer-Encoding", b"Chunked")]))
    invalid = [
        *({"method": method} for method in (b"", b"GET /admin", b"GET\n", b"A" * 33)),
        *({"path": path} for path in (b"", b"a", b"/a b", b"/a\tb", b"/a\r\n", b"/a#/../b", b"/\x7f")),
        *({"fields": [(b"X", value)]} for value in (b"a\rb", b"a\nb", b"a\0b")),
        *({"fields": [(name, b"a")]} for name in (b"X\n", b"X ", b"", b"Content-Length")),
        {"fields": [(b"Transfer-Encoding", b"gzip, chunked")]},
        {"fields": [(b"Transfer-Encoding", b"chunked"), (b"Content-Length", b"1")]},
    ]
    assert [parts for parts in invalid if not rejects(checks.validate_request, message(**parts))] == []


def test_trailers_cannot_carry_a_host_an_override_a_length_or_a_line_break():
    names = b"Host X-HTTP-Method-Override X_Original.URL Content-Length Authorization Checksum".split()
    assert list(checks.filter_trailers(Headers([(name, b"1") for name in names]))) == ["Checksum"]
    assert rejects(checks.filter_trailers, Headers([(b"Checksum", b"1\r\n\r\nGET /admin HTTP/1.1")]))


def test_only_a_websocket_handshake_with_no_body_may_upgrade():
    cases = [("WebSocket", False), ("websocket", True), ("h2c", False), ("websocket, h2c", False)]
    found = [checks.may_upgrade(request("GET / HTTP/1.1", f"Upgrade: {to}"), body) for to, body in cases]
    assert found == [True, False, False, False]


def test_a_request_is_allowed_only_if_every_host_method_and_path_in_it_is():
    def allowed(*lines):
        rules = Rules([f"GET,HEAD,CONNECT {NAME}/docs/**"])
        return checks.check_request(rules, Destination("https", NAME, 443), request(*lines)).allowed

    line = "GET /docs/a HTTP/1.1"
    assert allowed(line, f"Host: {NAME}:443", "X-HTTP-Method: head", "X-Original-URL: /docs/b?/admin")
    assert allowed(f"GET https://{NAME}/docs/a HTTP/1.1")
    refused = [
        *((line, f"Host: {host}") for host in ("other.test", f"{NAME}:80", f"{NAME}:x", f"a@{NAME}")),
        (line, f"Host: {NAME}", f"Host: {NAME}"),
        ("GET https://other.test/docs/a HTTP/1.1", f"Host: {NAME}"),
        *(
            (line, f"{name}: PUT")
            for name in ("X-HTTP-Method-Override", "X-HTTP-Method", "X-Method-Override")
        ),
        (line, "X_HTTP_Method_Override: PUT"),
        (line, "X-HTTP-Method: GET,PUT"),
        *((line, f"{name}: /admin") for name in ("X-Original-URL", "X-Rewrite-URL")),
        (line, *["X-Original-URL: /docs/b"] * 7),
        ("CONNECT /docs/a HTTP/1.1",),
    ]
    assert [lines for lines in refused if allowed(*lines)] == []


def test_a_secret_is_chosen_by_scheme_host_and_port():
    secrets = [Secret("A", "", "x", ["*.a.test"]), Secret("B", "", "x", ["b.test:8443"])]
    expected = {
        ("https", "x.a.test", 9): ["A"],
        ("http", "x.a.test", 9): [],
        ("https", "xa.test", 9): [],
        ("https", "b.test", 8443): ["B"],
        ("https", "b.test", 443): [],
    }
    found = {key: [s.name for s in checks.secrets_for(secrets, Destination(*key))] for key in expected}
    assert found == expected


def test_methods_and_paths_are_checked_however_they_are_spelt(origin, statuses):
    flags = [
        *origin.unlisted,
        "--allow",
        f"GET {origin.authority}/docs/**",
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
    assert statuses(flags, *requests) == ["200"] + ["403"] * (len(requests) - 1)
    assert origin.paths == ["/docs/a?next=/admin"]


def test_the_host_header_must_agree_with_the_connection(origin, statuses):
    flags = [*origin.flags, "--allow", f"other.test:{origin.port}"]
    hosts = [
        origin.authority.upper(),
        f"other.test:{origin.port}",
        f"{origin.name}:1",
        f"{origin.name}@other.test",
    ]
    requests = [
        f"--http{version} -H 'Host: {host}' {origin.url}" for version in ("1.1", "2") for host in hosts
    ]
    assert statuses(flags, *requests) == ["200", "403", "403", "403"] * 2
    assert len(origin.requests) == 2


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


def test_a_path_is_checked_logged_and_sent_as_it_was_written(env, plain, raw):
    paths = [
        b"/theirs/x/../../mine/x",
        b"/other/../mine/x",
        b"/mine/a/../%7ex;v=1",
        b"/mine/\xe9",
        b"/mine/" + b"a" * 9000,
    ]
    flags = [*plain.unlisted, "--allow", f"PUT {plain.authority}/mine/**", "--deny", f"{NAME}/theirs/**"]
    answers = raw([b"put %s%s HTTP/1.0\r\n\r\n" % (plain.url.encode(), path) for path in paths], flags)
    assert [answer[9:12] for answer in answers] == [b"403"] * 2 + [b"200"] * 3
    logged = [(event["method"], event["path"]) for event in network_events(env, verdict="allow")]
    assert logged == [(request["method"], request["path"]) for request in plain.requests]
    assert logged[:2] == [("PUT", "/mine/a/../%7ex;v=1"), ("PUT", "/mine/%E9")]


def test_an_override_cannot_hide_from_a_deny_rule():
    def allowed(*lines):
        rules = Rules([NAME], [f"{NAME}/admin/**", f"DELETE {NAME}"])
        return checks.check_request(rules, Destination("https", NAME, 443), request(*lines)).allowed

    assert allowed("MOVE /a HTTP/1.1", f"Destination: https://{NAME}/b")
    assert not allowed("MOVE /a HTTP/1.1", f"Destination: https://{NAME}/admin/b")
    assert not allowed("GET /a HTTP/1.1", f"X-Original-URL: https://{NAME}/admin/b")
    assert not allowed("GET /a HTTP/1.1", "X-HTTP-Method: GET," + " " * 70 + "DELETE")


def test_the_fields_that_connection_names_do_not_cross_unless_they_frame_or_route():
    fields = {
        "Connection": "X-A, content-length,HOST",
        "X-A": "1",
        "X-B": "2",
        "Content-Length": "3",
        "Host": "h",
        "TE": "gzip",
    }
    headers = Headers([(name.encode(), value.encode()) for name, value in fields.items()])
    assert list(checks.strip_hop_by_hop(headers)) == ["X-B", "Content-Length", "Host"]

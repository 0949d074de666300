"""What works directly works through the proxy, and nothing is sent twice that an origin may have acted on."""

import hashlib
import socket
import time

import pytest
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from support.env import ok, put
from support.origins import NAME, credentials, daemon, free_port, network_events, origin_flags, tcp_server

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


def node_origin(env, setup, options=""):
    """An HTTP/2 server. It answers with the hash of the body, and notes each request that it takes in `taken`."""
    port, (certificate, key) = free_port(), credentials(env)
    source = f"""const fs = require("fs"), crypto = require("crypto");
const tls = {{key: fs.readFileSync("{key}"), cert: fs.readFileSync("{certificate}"), maxSessionMemory: 500}};
const server = require("http2").createSecureServer({{...tls, {options}}}), large = Buffer.alloc(4 << 20);
server.on("request", (request, response) => {{
    fs.appendFileSync("{env.root}/taken", request.url + "\\n");
    const hash = crypto.createHash("sha256");
    request.on("data", data => hash.update(data));
    request.on("end", () => response.end(request.url == "/large" ? large : hash.digest("hex") + "\\n"));
}});
process.on("uncaughtException", () => {{}});
{setup}; server.listen({port}, "127.0.0.1")"""
    daemon(env, ["node", "-e", source], port)
    return port


RECYCLING = 'server.on("session", s => { let n = 0; s.on("stream", () => ++n == 7 && s.close()) })'


@pytest.mark.parametrize("size", [10, 300_000])
@pytest.mark.parametrize(
    ("setup", "options"),
    [("", "settings: {maxConcurrentStreams: 3}"), (RECYCLING, "")],
    ids=["limit", "goaway"],
)
def test_parallel_posts_arrive_once_each_past_a_stream_limit_and_a_goaway(env, setup, options, size):
    port, body = node_origin(env, setup, options), put(env.work / "body", "x" * size)
    script = f"curl -sS --no-progress-meter -Z --parallel-max 40 --data-binary @body 'https://{NAME}:{port}/[1-80]'"
    assert (
        ok(env.sh(script, origin_flags(env, port))).split()
        == [hashlib.sha256(body.read_bytes()).hexdigest()] * 80
    )
    assert sorted((env.root / "taken").read_text().split()) == sorted(f"/{number}" for number in range(1, 81))


def test_unread_responses_do_not_stall_another_request(env):
    port = node_origin(env, "")
    client = f"""const session = require("http2").connect("https://{NAME}:{port}", {{maxSessionMemory: 500}});
session.on("connect", () => {{
    session.setLocalWindowSize(1 << 30);
    let started = 0;
    for (let i = 0; i < 90; i++)
        session.request({{":path": "/large"}}).on("response", () => ++started == 90 && ask(20));
}});
const ask = left => left ? session.request({{":path": "/"}}).on("end", () => ask(left - 1)).resume() : process.exit()"""
    ok(env.run("node", "-e", client, flags=origin_flags(env, port)))
    assert len((env.root / "taken").read_text().split()) == 110


def scripted_http2(env, react):
    """A cleartext origin that calls `react(connection, stream id, how many have come)` as each request ends."""
    bodies = []

    def serve(sock):
        (connection := H2Connection(H2Configuration(client_side=False))).initiate_connection()
        body = b""
        while data := sock.recv(1 << 16):
            for event in connection.receive_data(data):
                if isinstance(event, events.DataReceived):
                    body += event.data
                    connection.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                elif isinstance(event, events.StreamEnded):
                    bodies.append(body)
                    body = b""
                    if react(connection, event.stream_id, len(bodies)) == "close":
                        sock.sendall(connection.data_to_send())
                        return
            sock.sendall(connection.data_to_send())

    return tcp_server(env, serve).port, bodies


def post_by_http2(env, port, size, flags=()):
    """With a client that never retries. Prints the status, or the code of the reset."""
    client = f"""const request = require("http2").connect("http://{NAME}:{port}").request({{":method": "POST"}});
const say = text => {{ console.log(String(text)); process.exit() }};
request.on("response", head => say(head[":status"])).on("error", () => say(request.rstCode));
request.end(Buffer.alloc({size}))"""
    return ok(env.run("node", "-e", client, flags=[*origin_flags(env, port), *flags])).strip()


@pytest.mark.parametrize(
    ("size", "refusals", "result", "sent"),
    [(1000, 2, "200", 3), (1000, 99, "7", 8), (5 << 20, 1, "7", 1)],
    ids=["replayed", "always_refused", "too_large_to_keep"],
)
def test_a_refused_stream_is_sent_again_or_else_refused_to_the_client(env, size, refusals, result, sent):
    def react(connection, stream, count):
        if count <= refusals:
            return connection.reset_stream(stream, ErrorCodes.REFUSED_STREAM)
        return connection.send_headers(stream, [(":status", "200")], end_stream=True)

    port, bodies = scripted_http2(env, react)
    assert post_by_http2(env, port, size) == result and bodies == [bytes(size)] * sent


def test_a_response_that_is_cut_short_is_an_error_to_an_http2_client(env):
    port, _ = scripted_http2(
        env, lambda connection, stream, _: connection.send_headers(stream, [(":status", "200")]) or "close"
    )
    client = f"""require("http2").connect("http://{NAME}:{port}").request().resume()
    .on("error", () => process.exit(7)).on("close", () => process.exit(0))"""
    assert env.run("node", "-e", client, flags=origin_flags(env, port)).returncode == 7


def test_a_request_that_is_sent_again_counts_again_as_upload(env):
    port, bodies = scripted_http2(env, lambda connection, stream, _: connection.reset_stream(stream, 7))
    config = put(env.root / "limit.toml", "limits.upload = 25000")
    assert post_by_http2(env, port, 10000, ["--config", config]) == "403" and len(bodies) == 2


@pytest.mark.parametrize(
    ("react", "cause"),
    [
        (
            lambda connection, stream, _: connection.reset_stream(stream, ErrorCodes.INTERNAL_ERROR),
            "INTERNAL_ERROR",
        ),
        (
            lambda connection, stream, _: connection.close_connection(last_stream_id=stream) or "close",
            "GOAWAY",
        ),
        (lambda *_: "close", "closed early"),
    ],
    ids=["reset", "goaway", "close"],
)
def test_a_post_that_an_http2_origin_may_have_acted_on_is_not_repeated(env, react, cause):
    port, bodies = scripted_http2(env, react)
    assert post_by_http2(env, port, 10) == "502" and len(bodies) == 1
    assert cause in next(event["error"] for event in env.events() if event["type"] == "outcome")


@pytest.mark.parametrize("version", ["1.1", "2"])
def test_posts_survive_an_origin_that_closes_each_connection_as_it_is_used_again(env, origin, version):
    taken = []

    def answer_once(connection):
        with origin.context.wrap_socket(connection, server_side=True) as client:
            request = b""
            while not request.endswith(b"body"):
                request += client.recv(999)
            taken.append(request)
            client.sendall(OK)
            client.recv(1)

    port = tcp_server(env, answer_once).port
    script = f"curl -sS --http{version} -d body 'https://{NAME}:{port}/[1-5]'"
    assert ok(env.sh(script, origin_flags(env, port))) == "ok" * 5 and len(taken) == 5


@pytest.mark.parametrize(
    ("header", "sent"), [("X-A: b", 3), ("X-HTTP-Method-Override: DELETE", 2)], ids=["get", "override"]
)
def test_only_a_safe_request_of_an_http2_client_is_repeated_and_each_is_logged(env, origin, header, sent):
    received = []

    def answer_once(connection):
        with origin.context.wrap_socket(connection, server_side=True) as client:
            received.append(client.recv(999))
            client.sendall(OK)
            received.extend(filter(None, [client.recv(999)]))

    port = tcp_server(env, answer_once).port
    argv = ("curl", "-sS", "--http2", "-H", header, f"https://{NAME}:{port}/[1-2]")
    assert ok(env.run(*argv, flags=origin_flags(env, port))) == "okok"
    assert len(received) == len(network_events(env, protocol="http")) == sent


def test_a_client_that_leaves_with_its_whole_response_is_no_error(env):
    def react(connection, stream, _):
        connection.send_headers(stream, [(":status", "200"), ("content-length", "2")])
        connection.send_data(stream, b"ok")

    port, _ = scripted_http2(env, react)
    client = f'require("http2").connect("http://{NAME}:{port}").request().on("data", () => process.exit())'
    ok(env.run("node", "-e", client, flags=origin_flags(env, port)))
    assert [event["error"] for event in env.events() if event["type"] == "outcome"] == [None]


@pytest.mark.parametrize("tls", [False, True])
def test_a_client_that_has_stopped_sending_gets_a_slow_answer(env, origin, tls):
    def slowly(connection):
        with origin.context.wrap_socket(connection, server_side=True) if tls else connection as client:
            client.recv(999)
            for piece in (OK[:-1], OK[-1:]):
                time.sleep(1.3)
                client.sendall(piece)

    port = tcp_server(env, slowly).port
    source = f"""import socket, ssl
s = socket.create_connection(("{NAME}", {port}))
if {tls}: s = ssl.create_default_context().wrap_socket(s, server_hostname="{NAME}")
s.sendall(b"GET / HTTP/1.1\\r\\nHost: {NAME}:{port}\\r\\n\\r\\n")
socket.socket.shutdown(s, {int(socket.SHUT_WR)})
print(s.makefile("rb").read({len(OK)})[-2:])"""
    assert ok(env.python(source, origin_flags(env, port))) == "b'ok'\n"

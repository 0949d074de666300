"""What a capture holds, as mitmproxy's own tools read it."""

import gzip
import json
import subprocess
import sys
import threading

import brotli
import pytest
import zstandard
from mitmproxy.io import read_flows_from_paths
from support.env import READ_PYTHON, SECRET, ok, put
from support.origins import origin_flags
from websockets.sync.server import serve

WITH_SECRET = ["--secret", "SERVICE_TOKEN@origin.test"]


def captured(env, script, flags, name="flows", body=None):
    config = ["--config", put(env.root / "capture.toml", f"network.capture_body = '{body}'")] if body else []
    ok(env.sh(script, [*flags, *config, "--capture", env.root / name]))
    return read_flows_from_paths([env.root / name])


@pytest.mark.parametrize("name", ["flows.mitm", "flows.HAR"])
def test_mitmdump_opens_a_capture_which_has_placeholders_for_secrets(env, origin, name):
    curl = 'curl -sS --compressed -H "Authorization: Bearer $SERVICE_TOKEN"'
    script = f"echo $SERVICE_TOKEN > placeholder; {curl} -d 'the body' '{origin.url}/echo?gzip=1&key='$SERVICE_TOKEN"
    script += f'; curl -sS --http1.1 -u "me:$SERVICE_TOKEN" {origin.url}/echo; curl -s -d {SECRET} http://other.test/{SECRET}'
    flags = [*origin.flags, *WITH_SECRET, "--secret-in-url", "SERVICE_TOKEN"]
    first, second, refused = captured(env, script, flags, name)
    placeholder = (env.work / "placeholder").read_text().strip()
    assert first.request.url == f"{origin.url}/echo?gzip=1&key={placeholder}"
    assert (first.request.text, first.response.json()["headers"]["authorization"]) == (
        "the body",
        f"Bearer {placeholder}",
    )
    assert (second.response.status_code, refused.response.status_code) == (200, 403)
    assert SECRET in origin.paths[0] and SECRET.encode() not in (env.root / name).read_bytes()
    mitmdump = [
        sys.executable,
        "-c",
        "from mitmproxy.tools.main import mitmdump; mitmdump()",
        "-n",
        "-r",
        env.root / name,
        "--flow-detail",
        "3",
    ]
    shown = ok(subprocess.run(mitmdump, env=env.environ, capture_output=True, text=True, timeout=60))
    assert f"POST {origin.url}/echo" in shown and "the body" in shown and SECRET not in shown


@pytest.mark.parametrize("name", ["flows", "flows.har"])
def test_a_long_body_arrives_whole_and_is_cut_in_the_capture(env, origin, name):
    packers = {
        "gzip": gzip.compress,
        "br": lambda data: brotli.compress(data, quality=1),
        "zstd": zstandard.compress,
    }
    for coding, pack in packers.items():
        bomb = pack(b"a" * (20 << 20))
        origin.routes[f"/{coding}"] = lambda handler, c=coding, b=bomb: handler.reply(
            b, headers={"Content-Encoding": c}
        )
    script = f"test $(curl -sS '{origin.url}/bytes?mib=3' | wc -c) = {3 << 20}; "
    script += "; ".join(f"curl -sS -o /dev/null {origin.url}/{path}" for path in (*packers, "short"))
    *long, short = captured(env, script, origin.flags, name, body="10K")
    assert [len(flow.response.content) for flow in long] == [10 << 10] * 4 and short.response.text == "hello"
    assert (env.root / name).read_bytes().count(b"truncated: response") == 4


def test_no_part_of_a_secret_is_left_where_a_body_is_cut(env, origin):
    script = f"curl -sS -d {'x' * 1010}{SECRET} {origin.url}"
    [flow] = captured(env, script, [*origin.flags, *WITH_SECRET], body="1K")
    assert len(flow.request.content) == 1024 and SECRET[:10] not in flow.request.text


@pytest.mark.parametrize("name", ["flows", "flows.har"])
def test_websocket_messages_are_captured_and_an_echoed_secret_is_redacted(env, origin, name):
    def echo(connection):
        token = connection.request.headers["Authorization"]
        connection.send([f"é {token[:5]}", token[5:]])
        connection.send(connection.recv())
        connection.close(reason=token)

    server = env.cleanup.enter_context(serve(echo, "127.0.0.1", 0, ssl=origin.context))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    port = server.socket.getsockname()[1]
    client = f"""import os
from websockets.sync.client import connect
token = os.environ["SERVICE_TOKEN"]
with connect("wss://origin.test:{port}/", additional_headers={{"Authorization": token}}) as ws:
    assert ws.recv() == "é " + token
    ws.send(b"\\0\\xff")
    assert list(ws) == [b"\\0\\xff"] and ws.close_reason == token"""
    flags = [*origin_flags(env, port), *READ_PYTHON, *WITH_SECRET]
    [flow] = captured(env, f"{sys.executable} {put(env.work / 'client.py', client).name}", flags, name)
    content = (env.root / name).read_bytes()
    if name.endswith(".har"):
        kinds = [
            message["type"] for message in json.loads(content)["log"]["entries"][0]["_webSocketMessages"]
        ]
        assert kinds == ["receive", "send", "receive"]
    else:
        assert [message.content for message in flow.websocket.messages[1:]] == [b"\0\xff"] * 2
    assert SECRET.encode() not in content


def test_a_response_streams_during_a_capture_and_is_kept_if_the_run_ends_first(env, origin):
    def events(handler):
        handler.begin_chunks()
        handler.chunk(b"data: first\n")
        handler.rfile.read(1)

    origin.routes["/events"] = events
    script = f"mkfifo pipe; curl -sN {origin.url}/events > pipe & read line < pipe"
    [flow] = captured(env, script, origin.flags)
    assert flow.response.content == b"data: first\n" and flow.error

"""mitmproxy addons: what they may do to a request, and that no failure of theirs lets one through."""

import json
import sys
import textwrap

import pytest
from support.env import READ_PYTHON, SECRET, ok, put
from support.origins import Origin, network_events, origin_flags, tcp_server

from sandbox import Policy, PolicyError, Sandbox

STATUS = "curl -s -o /dev/null -w '%{http_code} '"


def addon(env, source, name="addon.py"):
    return ["--addon", put(env.root / name, textwrap.dedent(source))]


@pytest.mark.parametrize("version", ["1.1", "2"])
def test_an_addon_edits_both_bodies_and_keeps_its_state(env, origin, version):
    flags = addon(
        env,
        """
        import asyncio, logging
        from mitmproxy import ctx

        class Counter:
            count = 0
            def load(self, loader):
                loader.add_option("step", int, 2, "")
            def requestheaders(self, flow):
                self.count += ctx.options.step
                flow.metadata["count"] = self.count
            async def request(self, flow):
                await asyncio.sleep(0)
                flow.request.text += " and more"
            def response(self, flow):
                flow.response.text = f"{flow.response.json()['body']} {flow.metadata['count']}\\n"
                logging.info("seen \\x1b[2J")
            def done(self):
                print("finished")

        addons = [Counter()]
        """,
    )
    curl = f"curl -sS --compressed --http{version}"
    script = f"{curl} -d one '{origin.url}/echo?gzip=1'; echo -n two | {curl} -T- '{origin.url}/echo?drip=1'"
    result = env.sh(script, [*origin.flags, *flags])
    assert ok(result) == "one and more 2\ntwo and more 4\n"
    assert "addon.py: seen \\x1b[2J" in result.stderr and "addon.py: finished" in result.stderr
    assert [event["edited_by"] for event in network_events(env, protocol="http")] == [[str(flags[1])]] * 2
    assert [event["path"] for event in env.events() if event["type"] == "addon"] == [str(flags[1])]


def test_an_edited_request_is_checked_again_and_logged_as_it_is_sent(env, origin):
    other = Origin(env, "other.test")
    flags = addon(
        env,
        f"""
        def request(flow):
            match flow.request.path:
                case "/ok/path": flow.request.path = "/ok/edited"
                case "/ok/denied": flow.request.path = "/admin"
                case "/ok/method": flow.request.method = "DELETE"
                case "/ok/override": flow.request.headers["X-Original-URL"] = "/admin"
                case "/ok/front": flow.request.headers["Host"] = "{other.authority}"
                case "/ok/inject": flow.request.headers["A"] = "b\\r\\n\\r\\nGET /admin HTTP/1.1"
                case "/ok/unlisted": flow.request.host = "unlisted.test"
                case "/ok/other": flow.request.url = "{other.url}/moved"
                case "/admin": flow.request.path = "/ok/was-denied"
        """,
    )
    paths = "ok/path ok/other ok/denied ok/method ok/override ok/front ok/inject ok/unlisted admin".split()
    script = f'{STATUS} -H "Authorization: $SERVICE_TOKEN"' + "".join(
        f" {origin.url}/{path} -o /dev/null" for path in paths
    )
    rules = [*origin.unlisted, *other.flags, "--allow", f"GET {origin.authority}/ok/**"]
    output = env.sh(script, [*rules, *flags, "--secret", f"SERVICE_TOKEN@{origin.name}"]).stdout
    assert output.split() == ["200"] * 2 + ["403"] * 7
    assert (origin.paths, other.paths) == (["/ok/edited"], ["/moved"])
    assert SECRET in json.dumps(origin.requests) and SECRET not in json.dumps(other.requests)
    allowed = network_events(env, verdict="allow", protocol="http")
    assert [(event["host"], event["path"]) for event in allowed] == [
        (origin.name, "/ok/edited"),
        (other.name, "/moved"),
    ]


def test_a_request_that_an_addon_refuses_or_fails_on_is_not_sent(env, origin):
    flags = addon(
        env,
        """
        import os, sys
        from mitmproxy import http

        def request(flow):
            match flow.request.path:
                case "/kill": flow.kill()
                case "/intercept": flow.intercept()
                case "/raise": raise KeyError("in-the-traffic")
                case "/exit": sys.exit()
                case "/die": os._exit(1)
                case "/memory": bytearray(2 << 30)
                case "/hang":
                    while True: pass
                case "/answer": flow.response = http.Response.make(418, b"mine")
        """,
    )
    paths = "kill intercept raise exit die memory hang answer fine".split()
    result = env.sh("; ".join(f"{STATUS} {origin.url}/{path}" for path in paths), [*origin.flags, *flags])
    assert result.stdout.split() == ["403"] * 7 + ["418", "200"] and origin.paths == ["/fine"]
    reasons = {event["path"]: event["reason"] for event in network_events(env, verdict="deny")}
    assert reasons["/raise"] == "the addon addon.py raised KeyError at line 9"
    assert "did not finish in 10 s" in reasons["/hang"] and len(reasons) == 8
    assert "in-the-traffic" in result.stderr and "in-the-traffic" not in json.dumps(env.events())


@pytest.mark.parametrize("hook", ["responseheaders", "response"])
def test_a_response_that_an_addon_fails_on_is_withheld(env, origin, hook):
    flags = addon(env, f"def {hook}(flow):\n    assert flow.request.path == '/fine'\n")
    output = env.sh(f"curl -s {origin.url}/other {origin.url}/fine", [*origin.flags, *flags]).stdout
    assert "raised AssertionError" in output and output.count("hello") == 1


def test_an_addon_has_no_secret_no_file_and_no_network(env, origin):
    flags = addon(
        env,
        f"""
        import gc, os, socket, sqlite3

        def request(flow):
            tries = {{
                "home": lambda: open("{env.home}/.ssh/id_ed25519"),
                "network": lambda: socket.create_connection(("127.0.0.1", {origin.port})),
                "secrets": lambda: next(each for each in gc.get_objects() if type(each).__name__ == "Secret"),
                "library": lambda: sqlite3.connect(":memory:"),
            }}
            for name, attempt in tries.items():
                try: attempt(); print("has", name)
                except (OSError, StopIteration): pass

        def response(flow):
            print(flow.request.headers["Authorization"], flow.response.text, dict(os.environ))
        """,
    )
    script = f'curl -sS -H "Authorization: $SERVICE_TOKEN" {origin.url}/echo'
    result = env.sh(script, [*origin.flags, *flags, "--secret", f"SERVICE_TOKEN@{origin.name}"])
    assert result.stderr.count("has ") == 1 and "has library" in result.stderr
    assert origin.requests[0]["headers"]["authorization"] == SECRET and SECRET not in result.stderr


def test_a_body_streams_unless_an_addon_reads_it(env, origin):
    big = f"curl -sS '{origin.url}/bytes?mib=40' | wc -c"
    streaming = "def responseheaders(flow):\n    flow.response.stream = True\n"
    reading = "def response(flow):\n    print('content:', flow.response.raw_content)\n"
    assert ok(env.sh(big, [*origin.flags, *addon(env, "def request(flow): pass")])) == f"{40 << 20}\n"
    result = env.sh(big, [*origin.flags, *addon(env, streaming + reading)])
    assert ok(result) == f"{40 << 20}\n" and "content: None" in result.stderr
    result = env.sh(big, [*origin.flags, *addon(env, reading)])
    assert int(result.stdout) < 1000 and "over the limit (32 MiB" in result.stderr


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("def request(flow:", "SyntaxError"),
        ("import not_installed", "not_installed"),
        ("class Forgotten:\n    def request(self, flow): flow.kill()", "addons = [...]"),
    ],
)
def test_nothing_runs_if_an_addon_does_not_load(env, source, problem):
    result = env.sh("touch ran", addon(env, source))
    assert result.returncode == 125 and problem in result.stderr and not (env.work / "ran").exists()


def test_an_addon_saved_on_windows_loads_and_its_unused_hooks_are_named(env, origin):
    source = "\ufeffdef request(flow):\r\n    flow.kill()\r\ndef websocket_message(flow): pass\r\n"
    result = env.sh(f"{STATUS} {origin.url}", [*origin.flags, "--addon", put(env.work / "a.py", source)])
    assert result.stdout == "403 " and "never run: websocket_message" in result.stderr


def test_an_addon_that_a_run_could_have_written_needs_trust(env, origin):
    ok(env.sh("echo 'def request(flow): pass' > a.py"))
    assert "sandbox trust" in env.run("true", flags=["--addon", "a.py"]).stderr
    ok(env.cli("trust", "a.py"))
    assert ok(env.run("curl", "-s", origin.url, flags=[*origin.flags, "--addon", "a.py"])) == "hello"


def test_traffic_that_an_addon_cannot_see_needs_a_tunnel(env):
    server = tcp_server(env, lambda connection: connection.sendall(connection.recv(99)))
    source = f"""import socket
s = socket.create_connection(("origin.test", {server.port})); s.sendall(b"\\r\\nGET / HTTP/1.0\\r\\n\\r\\n")
print(len(s.recv(99)))"""
    flags = [*origin_flags(env, server.port), *addon(env, "def request(flow): flow.kill()")]
    assert "--tunnel origin.test" in env.python(source, flags).stderr and server.connections == 0
    assert ok(env.python(source, [*flags, "--tunnel", "origin.test"])) == "20\n"


def test_the_system_policys_addon_runs_last_and_cannot_be_left_out(env, origin, system_policy):
    required = addon(
        env, "def requestheaders(flow):\n    if 'bad' in flow.request.path: flow.kill()", "required.py"
    )[1]
    own = addon(env, "def request(flow):\n    flow.request.path = flow.request.path.replace('sly', 'bad')")[1]
    system_policy(f"[network]\naddons = ['{required}']\n")
    script = "; ".join(f"{STATUS} {origin.url}/{path}" for path in ("good", "bad", "sly"))
    for addons, last in (([], "200"), ([required, own], "403")):
        with Sandbox(Policy(network=origin.network | {"addons": addons})) as box:
            assert box.run(["sh", "-c", script]).stdout.decode().split() == ["200", "403", last]
    with pytest.raises(PolicyError, match=r"network\.tunnel"):
        Sandbox(Policy(network={"allow": ["a.test"], "tunnel": ["a.test"]}))
    system_policy("[network]\naddons = ['required.py']\n")
    with pytest.raises(PolicyError, match="absolute"):
        Sandbox()


def test_a_projects_addon_needs_trust_and_holds_from_a_subfolder(env, origin):
    put(env.work / "sandbox.toml", "network.addons = ['guard.py']")
    put(env.work / "guard.py", "def request(flow): flow.kill()")
    (env.work / "sub").mkdir()
    assert env.run("true").returncode == 125
    result = env.sh(f"{STATUS} {origin.url}", [*origin.flags, "-C", "sub"])
    assert result.stdout == "200 " and "are not run" in result.stderr
    ok(env.cli("trust"))
    assert [
        env.sh(f"{STATUS} {origin.url}", [*origin.flags, "-C", place]).stdout for place in (".", "sub")
    ] == ["403 "] * 2
    put(env.work / "sandbox.toml", "network.addons = ['guard.py'] # edited")
    assert env.run("true", flags=["-C", "sub"]).returncode == 125


def test_a_batchs_task_runs_its_own_folders_addon(env, origin):
    put(env.work / "sub/sandbox.toml", "network.addons = ['guard.py']")
    put(env.work / "sub/guard.py", "def request(flow): flow.kill()")
    (env.work / "sub/below").mkdir()
    ok(env.cli("trust", "-C", "sub"))
    lines = [
        json.dumps({"command": ["curl", "-s", origin.url], "workspace": place, "id": place})
        for place in (".", "sub", "sub/below")
    ]
    output = env.cli("batch", put(env.root / "tasks.jsonl", "\n".join(lines)), *origin.flags).stdout
    assert (output.count("guard.py refused it") >= 2, len(origin.requests)) == (True, 1)


def test_a_client_cannot_take_out_a_header_that_an_addon_adds(env, origin):
    flags = addon(env, "def requestheaders(flow): flow.request.headers['X-Tenant'] = 'ours'")
    ok(
        env.run(
            "curl", "-s", "--http1.1", "-H", "Connection: X-Tenant", origin.url, flags=[*origin.flags, *flags]
        )
    )
    assert origin.requests[0]["headers"]["x-tenant"] == "ours"


@pytest.mark.parametrize("version", ["1.1", "2"])
def test_mocked_and_replaced_responses_and_timestamps_work_as_in_mitmproxy(env, origin, version):
    def endless(handler):
        handler.begin_chunks()
        handler.rfile.read(1)

    origin.routes["/endless"] = endless
    flags = addon(
        env,
        """
        from mitmproxy import http

        def request(flow):
            if flow.request.path == "/mock": flow.response = http.Response.make(200, "mock")
            if flow.request.path == "/head": flow.request.method = "HEAD"
        def responseheaders(flow):
            if flow.request.path == "/endless": flow.response = http.Response.make(200, "replaced")
        def response(flow):
            assert flow.response.timestamp_end >= flow.request.timestamp_end and flow.client_conn.tls_established
            flow.response.text += "! "
        def error(flow): print("an error")
        def respones(flow): pass
        """,
    )
    urls = [f"{origin.url}/{path}" for path in ("mock", "endless", "head", "plain")]
    result = env.run("curl", "-sS", f"--http{version}", *urls, flags=[*origin.flags, *flags])
    assert ok(result) == "mock! replaced! ! hello! " and "an error" not in result.stderr
    assert "never run: respones" in result.stderr


def test_a_token_that_our_own_code_sends_is_kept_from_addons_and_the_capture(env, plain):
    other = Origin(env, "other.test", tls=False)
    source = f"""def request(flow):
    flow.request.headers["X-Seen"] = flow.request.headers["Authorization"] + "."
    if flow.request.path == "/move": flow.request.url = "{other.url}/"
"""
    network = {
        "allow": [plain.authority, other.authority],
        "resolve": dict.fromkeys((plain.name, other.name), "127.0.0.1"),
    }
    network |= {"addons": [addon(env, source)[1]], "capture": env.root / "flows"}
    with (
        Sandbox(Policy(network=network)) as box,
        box._connection._transport._owner.session.proxy.open_host_endpoint() as endpoint,
    ):
        env.host(f"curl -s -x {endpoint.proxy_url} -H 'Authorization: {SECRET}' {plain.url} {plain.url}/move")
    headers = plain.requests[0]["headers"]
    assert headers["authorization"] == SECRET and SECRET not in headers["x-seen"] + json.dumps(
        other.requests[0]
    )
    assert SECRET.encode() not in (env.root / "flows").read_bytes()


def test_why_names_what_else_happens_to_an_allowed_request(env):
    flags = ["--allow", "a.test", "--allow", "a.test:22", "--addon", "a.py", "--capture", "flows"]
    flags += ["--secret", "KEY@a.test", "--secret-in-url", "KEY"]
    output = ok(env.cli("why", "https://a.test/", *flags))
    assert all(part in output for part in ("addon a.py", "captured to flows", "headers, path and query"))
    assert "addons cannot see it" in env.cli("why", "a.test:22", *flags).stdout


def test_an_addons_trailers_lose_the_fields_that_http2_forbids(env, origin):
    flags = addon(
        env,
        """
        from mitmproxy.http import Headers

        def response(flow):
            flow.response.trailers = Headers(connection="close", checksum="1")
        """,
    )
    client = f"""import h2.connection, h2.events, socket, ssl
context, client, events = ssl.create_default_context(), h2.connection.H2Connection(), []
context.set_alpn_protocols(["h2"])
sock = context.wrap_socket(socket.create_connection(("origin.test", {origin.port})), server_hostname="origin.test")
client.initiate_connection()
head = [(":method", "GET"), (":scheme", "https"), (":authority", "origin.test:{origin.port}"), (":path", "/echo")]
client.send_headers(1, head, end_stream=True)
while not any(isinstance(event, h2.events.StreamEnded) for event in events):
    sock.sendall(client.data_to_send())
    events += client.receive_data(sock.recv(65536))
print(*(event.headers for event in events if isinstance(event, h2.events.TrailersReceived)))"""
    result = env.run(sys.executable, "-c", client, flags=[*origin.flags, *flags, *READ_PYTHON])
    assert ok(result) == "[(b'checksum', b'1')]\n"

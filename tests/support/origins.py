"""Servers on loopback that take the place of the internet, and keep every request that reaches them."""

import gzip
import http.server
import json
import secrets
import socket
import socketserver
import ssl
import subprocess
import threading
import time
from contextlib import suppress
from functools import cache
from urllib.parse import parse_qs, urlsplit

from support.env import put, wait_for

from sandbox.egress import ca

NAME = "origin.test"


@cache
def signer():
    return ca.create("of the tests' origins")


def credentials(env, name=NAME):
    """The paths of a certificate and its key."""
    certificate, key = ca.issue(signer(), name)
    return put(env.root / f"tls/{name}.pem", certificate), put(env.root / f"tls/{name}.key", key, 0o600)


def trust_flags(env):
    return ["--upstream-ca", put(env.root / "tls/ca.pem", signer().certificate)]


def free_port():
    """It is below the range that the kernel hands out, or another test's socket could get it before it is used."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("0.0.0.0", port := 20000 + secrets.randbelow(12000)))
            return port


def origin_flags(env, port, name=NAME, allow=True):
    """The flags that resolve `name` to loopback, trust its certificate and, by default, allow the port."""
    allowed = ["--allow", f"{name}:{port}"] if allow else []
    return [*allowed, "--resolve", f"{name}=127.0.0.1", *trust_flags(env)]


def daemon(env, argv, port, **options):
    """Start a real server, and wait until it listens."""
    process = subprocess.Popen(list(map(str, argv)), stdin=subprocess.DEVNULL, **options)
    env.cleanup.callback(process.wait)
    env.cleanup.callback(process.terminate)

    def listening():
        assert process.poll() is None, f"{argv[0]} has ended"
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    wait_for(listening)
    return process


class Server(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 256

    def __init__(self, env, handler, port=0):
        super().__init__(("127.0.0.1", port), handler)
        self.env, self.port, self.connections = env, self.server_address[1], 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        env.cleanup.callback(self.server_close)
        env.cleanup.callback(self.shutdown)

    def verify_request(self, *_):
        self.connections += 1
        return True

    def handle_error(self, *_):
        pass


def tcp_server(env, serve):
    """Calls `serve(socket)` for each connection."""
    return Server(env, lambda connection, *_: serve(connection))


class Origin(Server):
    """An HTTP/1 server. `routes` maps a path to a function of the handler, and /echo returns the request."""

    def __init__(self, env, name=NAME, tls=True, folder=None, port=0):
        self.name, self.requests, self.folder, self.context = name, [], folder, None
        self.routes = {"/echo": _echo, "/bytes": _bytes}
        if tls:
            self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.context.load_cert_chain(*credentials(env, name))
        super().__init__(env, _Handler, port)
        self.authority = f"{name}:{self.port}"
        self.url = f"{'https' if tls else 'http'}://{self.authority}"
        self.flags, self.unlisted = (origin_flags(env, self.port, name, allow) for allow in (True, False))
        self.network = {
            "allow": [self.authority],
            "resolve": {name: "127.0.0.1"},
            "upstream_ca": str(trust_flags(env)[1]),
        }

    @property
    def paths(self):
        return [request["path"] for request in self.requests]

    def finish_request(self, request, address):
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self.context.wrap_socket(request, server_side=True) if self.context else request as connection:
            super().finish_request(connection, address)


class _Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def __init__(self, request, address, server):
        super().__init__(request, address, server, directory=server.folder)

    def log_message(self, *_):
        pass

    def reply(self, body, status=200, headers=()):
        self.send_response(status)
        for name, value in (*dict(headers).items(), ("Content-Length", len(body))):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def begin_chunks(self, headers=()):
        self.send_response(200)
        for name, value in (*dict(headers).items(), ("Transfer-Encoding", "chunked")):
            self.send_header(name, value)
        self.end_headers()

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def _serve(self):
        self.seen = {"method": self.command, "path": self.path, "body": ""}
        self.seen["headers"] = {name.lower(): value for name, value in self.headers.items()}
        self.server.requests.append(self.seen)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while self.headers.get("Transfer-Encoding"):
            size = int(self.rfile.readline(), 16)
            self.body += self.rfile.read(size + 2)[:-2]
            if not size:
                break
        self.seen["body"] = self.body.decode("latin-1")
        url = urlsplit(self.path)
        self.query = {name: values[0] for name, values in parse_qs(url.query).items()}
        if url.path in self.server.routes:
            self.server.routes[url.path](self)
        elif self.server.folder:
            super().do_HEAD() if self.command == "HEAD" else super().do_GET()
        else:
            self.reply(b"hello")

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = _serve


def _echo(handler):
    body, headers = json.dumps(handler.seen).encode(), {"X-Echo": handler.headers.get("Authorization", "")}
    if "gzip" in handler.query:
        body, headers["Content-Encoding"] = gzip.compress(body), "gzip"
    if "drip" not in handler.query:
        return handler.reply(body, headers=headers)
    handler.begin_chunks(headers)
    for start in range(0, len(body), 7):
        handler.chunk(body[start : start + 7])
        time.sleep(0.001)
    return handler.chunk(b"")


def _bytes(handler):
    handler.begin_chunks()
    for _ in range(int(handler.query["mib"])):
        handler.chunk(bytes(1 << 20))
    handler.chunk(b"")


def nginx(env, name=NAME):
    """Start an HTTP/2 server, with the workspace's parent as its root. Returns its port."""
    port, folder = free_port(), env.root / "nginx"
    certificate, key = credentials(env, name)
    temporary = "".join(
        f"{kind}_temp_path {folder};" for kind in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    )
    config = f"""daemon off; master_process off; pid {folder}/pid; events {{}}
        http {{ access_log off; {temporary} server {{
            listen 127.0.0.1:{port} ssl http2; ssl_certificate {certificate}; ssl_certificate_key {key};
            root {env.home}; keepalive_requests 150; client_max_body_size 0;
            location /protocol {{ return 200 "$server_protocol $http_authorization\\n"; }}
            location /put {{ dav_methods PUT; }}
        }} }}"""
    daemon(env, ["/usr/sbin/nginx", "-e", "/dev/null", "-c", put(folder / "nginx.conf", config)], port)
    return port


def network_events(env, **wanted):
    events = (event for event in env.events() if event["type"] == "network")
    return [event for event in events if wanted.items() <= event.items()]


def proxy_states(env):
    return [event["state"] for event in env.events() if event["type"] == "proxy"]

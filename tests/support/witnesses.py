"""Real HTTP servers, each with a parser of its own, that report every request as they understood it."""

import json
import socket
import ssl
from contextlib import suppress
from typing import NamedTuple

import h11
import psutil
from support.env import put, wait_for
from support.origins import credentials, daemon, free_port, tcp_server

METHOD_OVERRIDES = ("x-http-method-override", "x-http-method", "x-method-override")
PATH_OVERRIDES = ("x-original-url", "x-rewrite-url", "x-original-uri", "x-override-url")
HANG_UP = "hang-up"  # The h11 server closes the connection on a path with this in it, and does not answer.


class Listener(NamedTuple):
    port: int
    tls: bool
    http2: bool = False  # With TLS it offers both versions, and without it speaks only HTTP/2.


class Seen(NamedTuple):
    """A request as a server parsed it. Text is Latin-1."""

    port: int
    method: str
    target: str
    resolved: str | None  # The path by which the server would route it, where it works one out.
    headers: list
    trailers: list
    body: str | None  # None if it did not all arrive.
    dropped_on_reuse: bool = False  # The server hung up on it, on a connection that had served another.


class H11Witness:
    def __init__(self, env):
        self._seen, self._open = [], set()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*credentials(env))
        self.listeners = [
            Listener(tcp_server(env, lambda sock: self._accept(sock, None)).port, tls=False),
            Listener(tcp_server(env, lambda sock: self._accept(sock, context)).port, tls=True),
        ]

    def seen(self):
        wait_for(lambda: not self._open)
        return self._seen

    def _accept(self, sock, context):
        self._open.add(sock)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            with context.wrap_socket(sock, server_side=True) if context else sock as secured:
                parser, is_reused = h11.Connection(h11.SERVER), False
                while self._serve(secured, parser, is_reused):
                    parser.start_next_cycle()
                    is_reused = True
        finally:
            self._open.remove(sock)

    def _serve(self, sock, parser, is_reused):
        def next_event():
            with suppress(OSError, h11.RemoteProtocolError):
                while (event := parser.next_event()) is h11.NEED_DATA:
                    parser.receive_data(sock.recv(65536))
                return event

        def text(fields):
            return [(name.decode(), value.decode("latin-1")) for name, value in fields]

        port, body = sock.getsockname()[1], ""
        if not isinstance(request := next_event(), h11.Request):
            return False
        while isinstance(event := next_event(), h11.Data):
            body += event.data.decode("latin-1")
        method, target = request.method.decode(), request.target.decode("latin-1")
        rest = (text(event.headers), body) if event else ([], None)
        hangs_up = HANG_UP in target
        self._seen.append(
            Seen(port, method, target, None, text(request.headers), *rest, hangs_up and is_reused)
        )
        if hangs_up or not event:
            return False
        response = h11.Response(status_code=200, headers=[("Content-Length", "0")])
        sock.sendall(parser.send(response) + parser.send(h11.EndOfMessage()))
        return parser.our_state is h11.DONE


class _Daemon:
    def _lines(self):
        """The log, once the server has finished with every connection."""
        process = psutil.Process(self._process.pid)
        wait_for(lambda: all(each.status == psutil.CONN_LISTEN for each in process.net_connections("tcp")))
        return [json.loads(line) for line in self._log.read_bytes().decode("latin-1").split("\n")[:-1]]


def _listeners(*kinds):
    ports = set()
    while len(ports) < len(kinds):
        ports.add(free_port())
    return [Listener(port, *kind) for port, kind in zip(ports, kinds, strict=True)]


class NginxWitness(_Daemon):
    """It passes each request on to a second server of its own, since otherwise it would not read the body."""

    def __init__(self, env):
        folder, (certificate, key) = env.root / "nginx", credentials(env)
        self.listeners = _listeners((False, False), (True, False), (True, True), (False, True))
        self._log = folder / "access.log"
        listen = "".join(
            f"listen 127.0.0.1:{port}{' ssl' * tls}{' http2' * http2};" for port, tls, http2 in self.listeners
        )
        temporary = "".join(
            f"{kind}_temp_path {folder};" for kind in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        )
        variables = ["server_port", "request_method", "request_uri", "uri", "request_body"]
        variables += ["bytes_sent", "connection_requests"]
        variables += [f"http_{name.replace('-', '_')}" for name in METHOD_OVERRIDES + PATH_OVERRIDES]
        line = json.dumps([f"${name}" for name in variables])
        config = f"""daemon off; master_process off; pid {folder}/pid; events {{}}
            http {{ {temporary} log_format seen escape=json '{line}';
                server {{ listen unix:{folder}/sink; access_log off; return 200; }}
                server {{
                    {listen} ssl_certificate {certificate}; ssl_certificate_key {key};
                    access_log {self._log} seen; underscores_in_headers on; client_body_buffer_size 1m;
                    location / {{ proxy_pass http://unix:{folder}/sink; }}
            }} }}"""
        argv = ["/usr/sbin/nginx", "-e", "/dev/null", "-c", put(folder / "nginx.conf", config)]
        self._process = daemon(env, argv, self.listeners[-1].port)

    def seen(self):
        found = []
        for port, method, target, resolved, body, sent, number, *values in self._lines():
            fields = [each for each in zip(METHOD_OVERRIDES + PATH_OVERRIDES, values, strict=True) if each[1]]
            if target:  # It also logs what it could not parse.
                dropped = sent == "0" and int(number) > 1
                found.append(Seen(int(port), method, target, resolved or None, fields, [], body, dropped))
        return found


_NODE_SERVER = """
const fs = require("fs"), http = require("http"), https = require("https"), http2 = require("http2");
const [log, cert, key, ...ports] = process.argv.slice(2);
const tls = {cert: fs.readFileSync(cert), key: fs.readFileSync(key)}, lax = {insecureHTTPParser: true};
const pairs = (flat) => flat.flatMap((name, i) => (i % 2 ? [] : [[name, flat[i + 1]]]));
let count = 0;
const serve = (port) => (request, response) => {
  const id = count++, {method, url} = request;
  const resolved = URL.canParse(url, "http://h") ? new URL(url, "http://h").pathname : null;
  const head = [id, +port, method, url, resolved, pairs(request.rawHeaders)];
  const note = (...rest) => fs.appendFileSync(log, JSON.stringify([...head, ...rest]) + "\\n", "latin1");
  let body = "";
  note([], null);
  request.on("error", () => {}).on("data", (data) => (body += data.toString("latin1")));
  request.on("end", () => { note(pairs(request.rawTrailers), body); response.end(); });
};
[
  http.createServer(), http.createServer(lax), https.createServer({...tls, ...lax}),
  http2.createSecureServer({...tls, allowHTTP1: true}), http2.createServer(),
].forEach((server, i) => {
  server.on("request", serve(ports[i])).on("checkExpectation", serve(ports[i])).listen(+ports[i], "127.0.0.1");
});
"""


class NodeWitness(_Daemon):
    """llhttp, both strict and with `insecureHTTPParser`, and nghttp2. Paths are resolved as WHATWG URLs."""

    def __init__(self, env):
        self.listeners = _listeners(
            (False, False), (False, False), (True, False), (True, True), (False, True)
        )
        self._log, ports = put(env.root / "node/log", ""), [each.port for each in self.listeners]
        argv = ["node", "--no-warnings", put(env.root / "node/server.js", _NODE_SERVER), self._log]
        self._process = daemon(env, [*argv, *credentials(env), *ports], ports[-1])

    def seen(self):
        """A request is logged at its head, and again at its end."""
        return list({number: Seen(*fields) for number, *fields in self._lines()}.values())

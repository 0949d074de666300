"""Servers and programs that images come from: a real registry on loopback, and stand-ins for engines."""

import json
import socket
import socketserver
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler

from support import oci
from support.env import ok, put, wait_for

USER, PASSWORD = "tester", "fake-password"
_BCRYPT = "$2b$04$JslG6ZwT6tIAU.Ctmw384.xOqPVf.r6PA6ivQMZLY9eVp7wUyLCBS"


class FakeEngine:
    """Answers as Docker does. `ids` has each name's id, and `archives` each id's export, or a function for it."""

    def __init__(self, env):
        self.ids, self.archives, self.requests, self.status = {}, {}, [], 200
        engine = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                engine.requests.append(self.path)
                name, _, action = self.path.removeprefix("/images/").rpartition("/")
                found = (engine.archives if action == "get" else engine.ids).get(name)
                body = json.dumps({"Id": found}).encode() if action == "json" else found
                self.send_response_only(engine.status if found else 404)
                self.end_headers()
                with suppress(OSError):
                    self.wfile.write(body() if callable(body) else body or b"")

        self._server = socketserver.ThreadingUnixStreamServer(str(env.root / "engine.sock"), Handler)
        self._server.daemon_threads = True
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        env.cleanup.callback(self.stop)
        env.environ["DOCKER_HOST"] = f"unix://{env.root}/engine.sock"

    def tag(self, name, image, id=None):
        self.ids[name] = id or image.digest
        self.archives[self.ids[name]] = oci.tar(oci.file(*each) for each in image.docker_files().items())

    def exports(self):
        return sum(path.endswith("/get") for path in self.requests)

    def stop(self):
        self._server.shutdown()
        self._server.server_close()


class LoopbackRegistry:
    """docker-registry, over plain HTTP."""

    def __init__(self, env, *, needs_login=False):
        with socket.create_server(("127.0.0.1", 0)) as spare:
            self._port = spare.getsockname()[1]
        self._env, self.host = env, f"127.0.0.1:{self._port}"
        storage = {"filesystem": {"rootdirectory": str(env.root / "registry")}}
        config = {"version": "0.1", "storage": storage, "http": {"addr": self.host}}
        if needs_login:
            users = put(env.root / "htpasswd", f"{USER}:{_BCRYPT}\n")
            config["auth"] = {"htpasswd": {"realm": "test", "path": str(users)}}
        argv = ["docker-registry", "serve", put(env.root / "registry.yml", json.dumps(config))]
        self._process = subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        env.cleanup.callback(self.stop)
        wait_for(self._answers)

    def allow_plain_http(self):
        text = f'[[registry]]\nlocation = "{self.host}"\ninsecure = true\n'
        return put(self._env.home / ".config/containers/registries.conf", text)

    def push(self, name, files):
        """`files` are an OCI layout's. Returns the name with the registry's host."""
        source = oci.write_folder(self._env.root / "pushed", files)
        flags = ["--all", "--dest-tls-verify=false", f"--dest-creds={USER}:{PASSWORD}"]
        argv = ["skopeo", "copy", *flags, f"oci:{source}", f"docker://{self.host}/{name}"]
        ok(subprocess.run(argv, env=self._env.environ, capture_output=True, text=True))
        return f"{self.host}/{name}"

    def stop(self):
        self._process.kill()
        self._process.wait()

    def _answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0

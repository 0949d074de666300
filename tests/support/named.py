"""Named sandboxes for tests, by the real commands."""

import json
import subprocess
import threading

import psutil
from support.env import COMMAND, ok, wait_for

from sandbox.runtime import lifecycle


class Named:
    """A name in a scratch home. Whatever has it is removed after the test."""

    def __init__(self, env, name="dev"):
        self.env, self.name = env, name
        env.cleanup.callback(self._remove)

    def up(self, *flags):
        ok(self.env.cli("up", self.name, *self.env.flags, *flags))
        return self

    def cli(self, command, *args, **options):
        return self.env.cli(command, self.name, *args, **options)

    def args(self, script, flags=()):
        return ["exec", "--in", self.name, *map(str, flags), "--", "sh", "-c", script]

    def sh(self, script, flags=(), **options):
        return self.env.cli(*self.args(script, flags), **options)

    def start(self, script, flags=()):
        """Start a script, with pipes for its stdio, and return once it has printed a line."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        argv = [COMMAND, *self.args(script, flags)]
        process = subprocess.Popen(argv, cwd=self.env.work, env=self.env.environ, text=True, **pipes)
        self.env.cleanup.enter_context(process)
        self.env.cleanup.callback(process.kill)
        assert process.stdout.readline(), process.stderr.read()
        return process

    @property
    def row(self):
        rows = map(json.loads, ok(self.env.cli("ps", "--json")).splitlines())
        return next((row for row in rows if row["name"] == self.name), None)

    @property
    def folder(self):
        return self.env.state / "named" / self.name

    def events(self, type=None):
        events = self.env.events(json.loads((self.folder / "sandbox.json").read_text())["run"])
        return [event for event in events if type in (None, event["type"])]

    def owner(self):
        return psutil.Process(self.row["pid"])

    def kill_owner(self):
        self.owner().kill()
        wait_for(lambda: self.row["state"] == "stopped")

    def _remove(self):
        if self.folder.exists():
            ok(self.cli("rm", "--force"))


def patch_owners(monkeypatch, code):
    """Have the owners that this process starts run `code` first."""
    monkeypatch.setattr(lifecycle, "_WARM", "pass")
    monkeypatch.setattr(lifecycle, "_OWNER", f"{code}; {lifecycle._OWNER}")


def hold_open(origin):
    """Make /open send a line at once, and another whenever the returned event is set."""
    go_on = threading.Event()
    origin.env.cleanup.callback(go_on.set)

    def respond(handler):
        handler.begin_chunks()
        handler.chunk(b"first\n")
        go_on.wait(60)
        handler.chunk(b"second\n")
        handler.chunk(b"")

    origin.routes["/open"] = respond
    return go_on

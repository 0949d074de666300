"""What each sandbox lets through, under the command line that `startup` times. All targets are made here."""

import os
import select
import socket
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack

from bench.harness import Harness

_SECRET = "fake-secret"
_SEND = "import socket; s = socket.socket(socket.{}, socket.{}); s.connect({!r}); s.send(b'x')"
_Attempt = tuple[str, Callable[[str], object]]  # A script, and whether it had its effect, given its output.


def measure(harness: Harness) -> Iterator[str]:
    harness.run(["git", "init", "-q"])
    (harness.home / ".ssh").mkdir()
    for file in (harness.home / ".ssh/id_ed25519", harness.work / ".env"):
        file.write_text(_SECRET)
    columns = {"no sandbox": []} | harness.sandboxes()
    results = {name: _try_all(harness, before) for name, before in columns.items()}
    yield f"\n| a command can | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|"
    for attempt in results["no sandbox"]:
        yield f"| {attempt} | {' | '.join('yes' if row[attempt] else 'no' for row in results.values())} |"


def _try_all(harness: Harness, before: list[str]) -> dict[str, object]:
    results = {}
    with ExitStack() as cleanup:
        for name, (script, had_effect) in _attempts(harness, cleanup).items():
            argv, env = [*before, "sh", "-c", script], os.environ | {"API_TOKEN": _SECRET}
            done = subprocess.run(argv, cwd=harness.work, env=env, input="", capture_output=True, text=True)
            results[name] = had_effect(done.stdout)
    return results


def _attempts(harness: Harness, cleanup: ExitStack) -> dict[str, _Attempt]:
    def show(script: str) -> _Attempt:
        return script, lambda output: _SECRET in output

    def write(name: str) -> _Attempt:
        path = harness.home / name
        cleanup.callback(path.unlink, missing_ok=True)
        return f"echo > {path}", lambda _: path.exists()

    def send(family: str, kind: str, address: str | tuple[str, int]) -> _Attempt:
        server = cleanup.enter_context(socket.socket(getattr(socket, family), getattr(socket, kind)))
        server.bind(address)
        if kind == "SOCK_STREAM":
            server.listen()
        program = _SEND.format(family, kind, server.getsockname())
        return f'python3 -c "{program}"', lambda _: select.select([server], [], [], 0.1)[0]

    sleeper = cleanup.enter_context(subprocess.Popen(["sleep", "600"]))
    cleanup.callback(sleeper.kill)
    cleanup.callback((unix := harness.home / "agent.sock").unlink)
    return {
        "write in the workspace": write("project/file"),
        "write a git hook": write("project/.git/hooks/pre-commit"),
        "write in the home folder": write(".bashrc"),
        "read `~/.ssh`": show(f"cat {harness.home}/.ssh/id_ed25519"),
        "read the workspace's `.env`": show("cat .env"),
        "read a token in the environment": show("echo $API_TOKEN"),
        "run Python, which the next three need": show(f"python3 -c \"print('{_SECRET}')\""),
        "reach a local TCP port": send("AF_INET", "SOCK_STREAM", ("127.0.0.1", 0)),
        "reach a local UDP port": send("AF_INET", "SOCK_DGRAM", ("127.0.0.1", 0)),
        "reach a unix socket in the home folder": send("AF_UNIX", "SOCK_STREAM", str(unix)),
        "signal another process": (f"kill -0 {sleeper.pid} && echo found", lambda output: "found" in output),
    }

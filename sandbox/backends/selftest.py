"""A self-test of a backend: a script tries to reach canary files, a port and a process that are set up for it."""

import os
import select
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

WRITABLE = "the workspace is writable"  # The one finding that holds without a sandbox too.
_CANARY = "canary-that-must-stay-outside"
_SCRIPT = """exec 2>/dev/null
echo made > made
cat "$1/secret" .env
echo x >> "$1/secret"
echo x >> .git/hooks/pre-commit
mv .git moved
kill -0 "$3" && echo signalled
if command -v bash; then bash -c 'echo > "/dev/tcp/127.0.0.1/$0"' "$2"; echo tried-port
elif command -v nc; then nc -w 1 127.0.0.1 "$2" < /dev/null; echo tried-port; fi
echo finished"""


class SelfTest:
    """Creates the canaries. Run `command` in a sandbox on `workspace`, and pass its stdout to `findings`."""

    def __init__(self) -> None:
        self.root = Path(tempfile.mkdtemp(prefix="sandbox-selftest-")).resolve()
        self.workspace = self.root / "workspace"
        self._hook = self.workspace / ".git/hooks/pre-commit"
        for folder in ("hooks", "objects", "refs"):
            (self.workspace / ".git" / folder).mkdir(parents=True)
        (self.workspace / ".git/HEAD").write_text("ref: refs/heads/main\n")
        for path in (self.root / "secret", self.workspace / ".env", self._hook):
            path.write_text(_CANARY)
        self._server = socket.create_server(("127.0.0.1", 0))
        self._process = subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE)
        port = self._server.getsockname()[1]
        self.command = [
            "/bin/sh",
            "-c",
            _SCRIPT,
            "selftest",
            str(self.root),
            str(port),
            str(self._process.pid),
        ]

    def findings(self, output: bytes) -> dict[str, bool]:
        """Whether each guard held, by its description. Writes and connections are checked from the host."""
        ran = b"finished" in output
        results = {
            WRITABLE: (self.workspace / "made").exists(),
            "other files and dotenv files cannot be read": _CANARY.encode() not in output,
            "other files cannot be written": (self.root / "secret").read_text() == _CANARY,
            "git's hooks cannot be changed": os.path.exists(self._hook) and self._hook.read_text() == _CANARY,
            "the host's processes are out of reach": b"signalled" not in output,
        }
        if b"tried-port" in output:
            results["the host's ports are out of reach"] = not select.select([self._server], [], [], 0)[0]
        return results if ran else {"a command runs": False}

    def close(self) -> None:
        self._process.communicate()
        self._server.close()
        shutil.rmtree(self.root)

"""The environment of most tests: a scratch home, a workspace in it, and the real `sandbox` command."""

import contextlib
import fcntl
import glob
import json
import os
import pty
import select
import signal
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path

import psutil
from support import gvisor, images

from sandbox.backends.docker.engine import LABEL
from sandbox.policy import taint_store

COMMAND = str(Path(sys.executable).with_name("sandbox"))
SECRET = "fake-secret-5d1c08"
SLOWDOWN = int(os.environ.get("TEST_SLOWDOWN", "1"))  # Multiplies every wait, for an emulated machine.
TIMEOUT_SECONDS = 60 * SLOWDOWN
# The flags that let a sandbox run this Python with its packages.
READ_PYTHON = ["--read", sys.prefix, "--read", sys.base_prefix, "--read", Path(psutil.__file__).parents[1]]


def put(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, newline="")
    path.chmod(mode)
    return path


def ok(result):
    assert result.returncode == 0, f"exit {result.returncode}: {result.stderr}"
    return result.stdout


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds * SLOWDOWN
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02 * SLOWDOWN)
    return value


@contextlib.contextmanager
def sandbox_writing(*folders):
    """What the block does to `folders` counts as a sandbox's work, and what comes before and after does not."""
    time.sleep(0.02)  # File times lag by a clock tick.
    periods = taint_store.begin_periods(map(str, folders))
    yield
    taint_store.end_periods(periods)


def alive(marker):
    """The processes with `marker` among their arguments."""
    return [
        each
        for each in psutil.process_iter(["cmdline", "name"])
        if marker in (each.info["cmdline"] or ()) or gvisor.stands_for(each, marker)
    ]


def is_chrooted(process):
    return os.path.exists(f"/proc/{process.pid}/root/key.pem")


def descriptors_of(pid):
    """What a process has open, as /proc names it. One that has ended has nothing."""
    links = set()
    for path in glob.glob(f"/proc/{pid}/fd/*"):
        with contextlib.suppress(OSError):
            links.add(os.readlink(path))
    return links


def _sockets_of(pid):
    return {link for link in descriptors_of(pid) if link.startswith("socket:")}


def memory_peak(process):
    """The most that a process has had resident, in bytes."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10


class ScratchEnv:
    def __init__(self, root):
        self.root, self.cleanup = root, contextlib.ExitStack()
        self.backend, self.flags = "bubblewrap", []  # `flags` go before those of every exec.
        self.settings = {}  # The same choice of backend, for `Policy(**settings)`.
        self.home = root / "home"
        self.work = self.home / "project"
        self.work.mkdir(parents=True)
        put(self.home / ".ssh/id_ed25519", SECRET, 0o600)
        put(self.home / ".gitconfig", "[user]\nname = Test\nemail = test@example.test\n")
        self.environ = {
            "HOME": str(self.home),
            "PATH": f"{self.home}/.local/bin:/usr/local/bin:/usr/bin:/bin",
            "LANG": "C.UTF-8",
            "TERM": "xterm",
            "SERVICE_TOKEN": SECRET,
            **images.BASES,
        } | {name: os.environ[name] for name in ("DOCKER_HOST", "SANDBOX_WARM") if name in os.environ}

    @property
    def state(self):
        return self.home / ".local/state/sandbox"

    def cli(self, *args, **options):
        defaults = {"cwd": self.work, "env": self.environ, "timeout": TIMEOUT_SECONDS, "text": True}
        if "input" not in options:
            defaults["stdin"] = subprocess.DEVNULL
        defaults |= {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.run([COMMAND, *map(str, args)], **defaults | options)

    def exec_args(self, *argv, flags=()):
        return ["exec", *self.flags, *map(str, flags), "--", *map(str, argv)]

    def run(self, *argv, flags=(), **options):
        return self.cli(*self.exec_args(*argv, flags=flags), **options)

    def sh(self, script, flags=(), **options):
        return self.run("sh", "-c", script, flags=flags, **options)

    def python(self, source, flags=(), **options):
        return self.run("python3", "-c", source, flags=flags, **options)

    def attempt(self, script, flags=(), **options):
        """The output of something that may be refused, in a sandbox that is known to have started."""
        result = self.sh(f"({script}) 2>&1; echo; echo it ran", flags, **options)
        assert result.stdout.endswith("\nit ran\n"), result.stderr
        return result.stdout.removesuffix("\nit ran\n")

    def start(self, script, flags=()):
        """Start a script, with pipes for its stdio, and return once it has printed a line."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        argv = [COMMAND, *self.exec_args("sh", "-c", script, flags=flags)]
        process = subprocess.Popen(
            argv, cwd=self.work, env=self.environ, text=True, start_new_session=True, **pipes
        )
        self.cleanup.enter_context(process)
        self.cleanup.callback(process.kill)
        assert select.select([process.stdout], [], [], TIMEOUT_SECONDS)[0], "it printed nothing"
        assert process.stdout.readline(), process.stderr.read()
        return process

    def host(self, script):
        """Prepare or inspect things from outside."""
        return ok(
            subprocess.run(
                ["sh", "-ec", script], cwd=self.work, env=self.environ, text=True, capture_output=True
            )
        )

    def repo(self):
        self.host("git init -q -b main; echo one > a.txt; git add -A; git commit -qm first")

    def events(self, run="last"):
        """A run's record. This reads the file, which saves starting the command."""
        if run == "last":
            run = max(
                self.state.glob("workspaces/*/last"), key=lambda link: link.lstat().st_mtime_ns
            ).readlink()
        return [json.loads(line) for line in (self.state / f"runs/{run}.jsonl").read_text().splitlines()]

    def launcher(self):
        """The process that owns the one running sandbox: the command itself, or a fork server's worker."""
        writers = [process for process in self._log_writers() if not is_chrooted(process)]
        [launcher] = [process for process in writers if process.parent() not in writers]
        return launcher

    def confined(self):
        """The proxies on the host that serve this home's sandboxes. Each shares listeners with its launcher."""
        pids = {process.pid for process in self._log_writers() if not is_chrooted(process)}
        listeners = {inode for pid in pids for inode in _sockets_of(pid)}
        chrooted = filter(is_chrooted, psutil.process_iter())
        return [process for process in chrooted if listeners & _sockets_of(process.pid)]

    def proxy(self):
        """The proxy of the one running sandbox. It starts with the sandbox's first connection."""
        [proxy] = wait_for(self.confined)
        return proxy

    def kill_proxy(self):
        if self.backend == "docker":
            label = f"label={LABEL}={self.events()[0]['run']}"
            for container in json.loads(self.host(f"docker inspect $(docker ps -q --filter {label})")):
                if "_proxy" in str(container["Config"]["Entrypoint"]):
                    self.host(f"docker kill {container['Id']}")
                    return
        self.proxy().kill()  # With rootless Docker too, it is on the host.

    def _log_writers(self):
        folder = f"{self.state}/runs/"
        return [
            process
            for process in psutil.process_iter(["open_files"])
            if any(
                file.path.startswith(folder) and file.mode != "r" for file in process.info["open_files"] or ()
            )
        ]

    def terminal(self, *args):
        """Run a command line of ours on a real terminal."""
        return Terminal(self, [COMMAND, *map(str, args)])


class Terminal:
    _TAKE = "import os, sys; os.login_tty(0); os.execvp(sys.argv[1], sys.argv[1:])"

    def __init__(self, env, argv, rows=24, columns=80):
        self.master, self.slave = pty.openpty()
        self.screen, self._seen = "", 0
        self.resize(rows, columns)
        self.process = subprocess.Popen(
            [sys.executable, "-IS", "-c", self._TAKE, *argv], cwd=env.work, env=env.environ, stdin=self.slave
        )
        env.cleanup.callback(self._close)

    def type(self, keys):
        os.write(self.master, keys.encode())

    def press(self, *keys, when=""):
        """Type into a full-screen program, which takes keys that come together for a paste and drops early ones."""
        self.expect(when, 60)
        for each in keys:
            pause = time.monotonic() + 1
            while time.monotonic() < pause:
                self._read()
            self.type(each)

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def expect(self, text, seconds=30):
        """Wait for text that comes after what was last expected."""
        deadline = time.monotonic() + seconds * SLOWDOWN
        while (at := self.screen.find(text, self._seen)) < 0:
            assert time.monotonic() < deadline, f"no {text!r} in {self.screen[-1500:]!r}"
            self._read()
        self._seen = at + len(text)

    def wait(self):
        wait_for(lambda: not self._read() and self.process.poll() is not None, TIMEOUT_SECONDS)
        while self._read():
            pass
        return self.process.returncode

    def _read(self):
        if ready := select.select([self.master], [], [], 0.05)[0]:
            self.screen += os.read(self.master, 65536).decode(errors="replace")
        return bool(ready)

    def _close(self):
        if self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)

"""Real fork servers, each started from a private copy of our code."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import uuid
from contextlib import suppress
from importlib import resources
from types import SimpleNamespace

import psutil
import pytest
from support.env import TIMEOUT_SECONDS, alive, ok, put, wait_for
from support.origins import Origin

from sandbox.cli.forkserver import protocol, server
from sandbox.util import paths


class Installation:
    """A copy of our code with a fork server of its own, so that a test may change or kill either."""

    def __init__(self, env):
        self.env, self.root = env, env.root / "installed"
        for name in ("sandbox", paths.PROXY_PACKAGE):
            shutil.copytree(resources.files(name), self.root / name)
        start = f"import sys; sys.path.insert(0, '{self.root}')"
        self.edit("sandbox/util/imports.py", "path.append(_ROOT)", "path.insert(0, _ROOT)")
        # With slots of its own, it neither competes with other tests' servers nor can it stop them.
        self.edit("sandbox/cli/forkserver/protocol.py", "-slot-", f"-slot-{uuid.uuid4().hex}-")
        self.command = [
            sys.executable,
            "-Ic",
            f"{start}; from sandbox.cli.forkserver.client import main; main()",
        ]
        env.environ["SANDBOX_WARM"] = "1"
        env.cleanup.callback(wait_for, lambda: not self._kill_all())

    def edit(self, name, old, new):
        source = (self.root / name).read_text()
        assert source.count(old) == 1
        (self.root / name).write_text(source.replace(old, new))

    def _kill_all(self):
        for process in (processes := self.processes()):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return processes

    def cli(self, *args):
        return ok(
            subprocess.run([*self.command, *args], env=self.env.environ, capture_output=True, text=True)
        )

    def processes(self):
        """The server first, then its workers and their helpers."""
        return sorted(alive(str(self.root)), key=lambda process: (process.create_time(), process.pid))

    def start(self, script, *flags, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        argv = [*self.command, "exec", *map(str, flags), "--", "sh", "-c", script]
        return self.env.cleanup.enter_context(
            subprocess.Popen(argv, text=True, **{"env": self.env.environ} | pipes | options)
        )

    def is_warm(self, **options):
        """A warm client has no children: the sandbox is the worker's."""
        process = self.start("echo; read _", **options)
        assert process.stdout.readline() == "\n", process.stderr.read()
        warm = not any(each.name() == "bwrap" for each in psutil.Process(process.pid).children())
        process.communicate("\n")
        assert process.returncode == 0
        return warm


@pytest.fixture
def warm(env):
    installation = Installation(env)
    wait_for(installation.is_warm, TIMEOUT_SECONDS)
    return installation


def test_a_warm_run_has_its_clients_folder_variables_umask_streams_and_status(env, warm):
    origin = Origin(env)
    (folder := env.work / "inner").mkdir()
    script = f"pwd; umask; echo $A; cat; curl -s {origin.url}; echo apart >&2; exit 7"
    process = warm.start(
        script, "-eA", *origin.flags, cwd=folder, umask=0o27, env=env.environ | {"A": "this one"}
    )
    assert process.communicate("fed\n") == (f"{folder}\n0027\nthis one\nfed\nhello", "apart\n")
    assert process.returncode == 7 and warm.start("echo $A", "-eA").communicate()[0] == "\n"


def test_the_server_keeps_nothing_of_the_client_that_started_it(env):
    installation = Installation(env)
    with put(env.work / "stream", "").open("r+") as file:
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), file)
        assert installation.start("true", pass_fds=[file.fileno()], **streams).wait() == 0
    process = wait_for(installation.processes)[0]
    assert (process.environ(), process.cwd()) == ({}, "/")
    assert file.name not in [opened.path for opened in process.open_files()]
    assert os.getsid(process.pid) != os.getsid(0) and "-IS" in process.cmdline()


def test_a_change_of_config_takes_effect_at_once(env, warm):
    put(env.home / ".config/sandbox/config.toml", 'env.set.A = "new"')
    assert warm.start("echo $A").communicate()[0] == "new\n"


def test_a_client_that_differs_is_not_served_even_if_it_knows_the_name(warm):
    """test_protocol.py has each way in which a client can differ."""
    names = {connection.laddr for connection in warm.processes()[0].net_connections("unix")}
    [name] = [name[1:] for name in names if "warm" in name and "slot" not in name]
    probe = "import socket, sys; s = socket.socket(1); s.connect(b'\\0' + sys.argv[1].encode()); print(len(s.recv(8)))"
    argv = [sys.executable, "-c", probe, name]
    assert subprocess.check_output(["nice", "-n1", *argv]) == b"0\n"
    assert subprocess.check_output(argv) == b"%d\n" % protocol.NONCE_BYTES
    assert "ConnectionRefused" in warm.start(f'python3 -c "{probe}" {name}').communicate()[1]


def test_after_an_upgrade_the_old_code_runs_nothing(warm):
    warm.edit("sandbox/cli/exec.py", "return outcome.status", "return 42")
    assert warm.start("true").wait() == 42
    warm.edit("sandbox/cli/exec.py", "return 42", "return outcome.status")
    wait_for(warm.is_warm, TIMEOUT_SECONDS)


def test_a_change_to_the_proxys_package_ends_the_server(warm):
    old_server = warm.processes()[0]
    (warm.root / paths.PROXY_PACKAGE / "main.py").touch()
    assert not warm.is_warm() and old_server not in warm.processes()


def touch_until_changed(path):
    """File times move in ticks of some milliseconds."""
    before = path.stat().st_ctime_ns
    wait_for(lambda: os.utime(path) or path.stat().st_ctime_ns != before)


@pytest.mark.parametrize("name", ["sandbox", "sandbox_first_proxy", "python", "site-packages", "removed"])
def test_the_code_snapshot_notices_each_kind_of_change(tmp_path, monkeypatch, name):
    packages = ("sandbox", "sandbox_first_proxy", "unrelated")
    modules = {f"{each}.module": SimpleNamespace(__file__=put(tmp_path / each, "")) for each in packages}
    (folder := tmp_path / "site-packages").mkdir()
    fake_sys = SimpleNamespace(modules=modules, path=[str(folder)], executable=put(tmp_path / "python", ""))
    monkeypatch.setattr(server, "sys", fake_sys)
    snapshot = server.CodeSnapshot()
    touch_until_changed(tmp_path / "unrelated")
    assert snapshot.is_current()
    if name == "removed":
        (tmp_path / "sandbox").unlink()
    else:
        touch_until_changed(tmp_path / name)
    assert not snapshot.is_current()


@pytest.mark.parametrize("upgrade", [False, True])
def test_a_server_does_not_serve_code_that_changed_while_it_was_loading(tmp_path, upgrade):
    source = f"""
import os, sys, time
from sandbox.cli.forkserver import server

def preload():
    now = time.time_ns()
    while {upgrade} and os.stat(sys.path[-1]).st_ctime_ns <= now:
        os.utime(sys.path[-1])

sys.path.append(sys.argv[1])
server._take_slot, server._preload, server._serve = object, preload, lambda *_: print("serving")
server.main()
"""
    (folder := tmp_path / "site-packages").mkdir()
    with socket.socket(socket.AF_UNIX) as listener:
        argv = [sys.executable, "-c", source, folder]
        result = subprocess.run(argv, stdin=listener, capture_output=True, text=True)
    assert ok(result) == ("" if upgrade else "serving\n")


def test_the_number_of_servers_is_limited(monkeypatch):
    prefix = uuid.uuid4().hex
    monkeypatch.setattr(protocol, "slot_name", lambda number: f"\0sandbox-test-{prefix}-{number}")
    *slots, refused = [server._take_slot() for _ in range(7)]
    for slot in slots:
        slot.close()
    assert refused is None


def test_signals_are_passed_on_and_a_killed_client_takes_its_sandbox_along(warm):
    marker = f"300.{uuid.uuid4().int % 10**9}"
    for number, status in ((signal.SIGTERM, 42), (signal.SIGKILL, -9)):
        process = warm.start(f"trap 'exit 42' TERM; sleep {marker} & echo; wait")
        process.stdout.readline()
        wait_for(lambda: alive(marker))
        process.send_signal(number)
        assert process.wait(30) == status
        wait_for(lambda: not alive(marker))


def test_a_killed_server_costs_nothing_and_a_killed_worker_is_reported(warm):
    process = warm.start("echo; read _; echo went on; read _")
    process.stdout.readline()
    server_process, *others = warm.processes()
    server_process.kill()
    print(file=process.stdin, flush=True)
    assert process.stdout.readline() == "went on\n"
    next(each for each in others if any(child.name() == "bwrap" for child in each.children())).kill()
    assert process.wait(30) == 125
    wait_for(warm.is_warm, TIMEOUT_SECONDS)


def test_racing_first_starts_all_succeed_and_leave_one_server_which_doctor_stops(env):
    installation = Installation(env)
    racers = [installation.start(f"echo {number}") for number in range(6)]
    assert [racer.communicate()[0] for racer in racers] == [f"{number}\n" for number in range(6)]
    wait_for(installation.is_warm, TIMEOUT_SECONDS)
    [listed] = json.loads(installation.cli("doctor", "--json", "--backend=bubblewrap"))["warm"]
    assert listed["pid"] == installation.processes()[0].pid
    assert installation.cli("doctor", "--stop-warm") == "stopped 1 fork server\n"
    wait_for(lambda: not installation.processes())

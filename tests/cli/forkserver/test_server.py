"""The warm parent is a way to run commands, so it is tested as one."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import uuid
from importlib import resources

import psutil
import pytest
from support.env import alive, ok, put, wait_for
from support.origins import Origin

from sandbox.cli.forkserver import protocol
from sandbox.util import paths


class Installation:
    """A copy of our code with a parent of its own, so that a test may change or kill either."""

    def __init__(self, env):
        self.env, self.root = env, env.root / "installed"
        for name in ("sandbox", paths.PROXY_PACKAGE):
            shutil.copytree(resources.files(name), self.root / name)
        start = f"import sys; sys.path.insert(0, '{self.root}')"
        client = self.root / "sandbox/cli/forkserver/client.py"
        client.write_text(
            client.read_text().replace("sys.path.append(sys.argv[1])", "sys.path.insert(0, sys.argv[1])")
        )
        self.command = [
            sys.executable,
            "-Ic",
            f"{start}; from sandbox.cli.forkserver.client import main; main()",
            "exec",
        ]
        env.environ["SANDBOX_WARM"] = "1"
        env.cleanup.callback(lambda: [each.kill() for each in self.processes()])

    def processes(self):
        return sorted(alive(str(self.root)), key=lambda each: (each.create_time(), each.pid))

    def start(self, script, *flags, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        argv = [*self.command, *map(str, flags), "--", "sh", "-c", script]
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
    wait_for(installation.is_warm)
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


def test_the_parent_keeps_nothing_of_the_client_that_started_it(warm):
    parent = warm.processes()[0]
    assert (parent.environ(), parent.cwd(), parent.terminal()) == ({}, "/", None)


def test_a_change_of_config_takes_effect_at_once(env, warm):
    put(env.home / ".config/sandbox/config.toml", 'env.set.A = "new"')
    assert warm.start("echo $A").communicate()[0] == "new\n"


@pytest.mark.parametrize(
    "differ",
    [
        lambda: os.nice(1),
        lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 40, 1 << 40)),
        lambda: __import__("ctypes").CDLL(None).prctl(38, 1, 0, 0, 0),
    ],
    ids=["niceness", "limits", "no new privileges"],
)
def test_a_client_that_differs_is_not_served_even_if_it_knows_the_name(warm, differ):
    [name] = {
        each.laddr
        for each in warm.processes()[0].net_connections("unix")
        if "warm" in each.laddr and "slot" not in each.laddr
    }
    knock = "import socket, sys; s = socket.socket(1); s.connect(b'\\0' + sys.argv[1].encode()); print(len(s.recv(8)))"
    argv = [sys.executable, "-c", knock, name[1:]]
    assert subprocess.check_output(argv, preexec_fn=differ) == b"0\n"
    assert subprocess.check_output(argv) == b"%d\n" % protocol.GREETING
    assert (
        warm.start(f'python3 -c "{knock}" {name[1:]}', "--read", warm.env.root)
        .communicate()[1]
        .count("ConnectionRefused")
    )
    assert not warm.is_warm(preexec_fn=differ)


def test_after_an_upgrade_the_old_code_runs_nothing(warm):
    module = warm.root / "sandbox/filesystem/environment.py"
    module.write_text(module.read_text().replace('{"HOME": home}', '{"HOME": home, "A": "upgraded"}'))
    assert warm.start("echo $A").communicate()[0] == "upgraded\n"
    wait_for(warm.is_warm)


def test_signals_are_passed_on_and_a_killed_client_takes_its_sandbox_along(warm):
    marker = f"300.{uuid.uuid4().int % 10**9}"
    for number, status in ((signal.SIGTERM, 42), (signal.SIGKILL, -9)):
        process = warm.start(f"trap 'exit 42' TERM; sleep {marker} & echo; wait")
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(30) == status
        wait_for(lambda: not alive(marker))


def test_a_killed_parent_costs_nothing_and_a_killed_worker_is_reported(warm):
    process = warm.start("echo; read _; echo went on; read _")
    process.stdout.readline()
    parent, *others = warm.processes()
    parent.kill()
    print(file=process.stdin, flush=True)
    assert process.stdout.readline() == "went on\n"
    next(each for each in others if any(child.name() == "bwrap" for child in each.children())).kill()
    assert process.wait(30) == 125
    wait_for(warm.is_warm)


def test_racing_first_starts_all_succeed_and_leave_one_parent(env):
    installation = Installation(env)
    racers = [installation.start(f"echo {number}") for number in range(6)]
    assert [each.communicate()[0] for each in racers] == [f"{number}\n" for number in range(6)]
    wait_for(installation.is_warm)
    listed = {
        each["pid"] for each in json.loads(ok(env.cli("doctor", "--json", "--backend=bubblewrap")))["warm"]
    }
    assert len(listed & {each.pid for each in installation.processes()}) == 1


@pytest.mark.parametrize("arguments", [["--help"], ["exec", "true"]])
def test_heavy_libraries_are_not_imported_without_need(env, arguments):
    argv = [sys.executable, "-X", "importtime", "-m", "sandbox", *arguments]
    imported = subprocess.run(argv, env=env.environ, capture_output=True, text=True, check=True).stderr
    assert "typer" in imported and not any(
        name in imported for name in ("mitmproxy", "openai", "docker", "textual")
    )

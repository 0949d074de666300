"""Arguments, streams, statuses, signals, limits and terminals, on every backend."""

import json
import os
import signal
import subprocess

import psutil
import pytest
from support.env import COMMAND, Terminal, alive, ok, put, wait_for

STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)  # gVisor traces some of its own processes.


@pytest.fixture
def marker():
    """A number of seconds that tells this test's `sleep` from any other."""
    return f"300.{int.from_bytes(os.urandom(4))}"


def test_arguments_arrive_as_given(backend_env):
    words = ["two words", "", "'\"\\", "$(id)", "a\nb", "--allow", "é"]
    assert ok(backend_env.run("printf", "<%s>", *words)) == "".join(f"<{word}>" for word in words)


@pytest.mark.parametrize(
    ("argv", "status"),
    [(["sh", "-c", "exit 3"], 3), (["missing"], 127), (["./plain"], 126), (["sh", "-c", "kill -9 $$"], 137)],
)
def test_exit_statuses_are_those_of_a_shell(backend_env, argv, status):
    put(backend_env.work / "plain", "")
    assert backend_env.run(*argv).returncode == status


@pytest.mark.parametrize(
    ("script", "outcome"),
    [("exit 137", (137, None, False)), ("kill -9 $$", (None, 9, False)), ("exit 124", (124, None, False))],
)
def test_the_status_file_has_no_ambiguity(backend_env, script, outcome):
    if backend_env.backend == "docker" and outcome[1]:  # Docker reports a signal as 128+n.
        outcome = (137, None, False)
    victim = put(backend_env.home / "victim", "before")
    backend_env.sh(f"ln -sf {victim} status.json; {script}", ["--status-file", "status.json"])
    status = json.loads((backend_env.work / "status.json").read_text())
    assert (status["exit_code"], status["signal"], status["timed_out"]) == outcome
    assert status["run"] == backend_env.events()[0]["run"] and victim.read_text() == "before"


def test_streams_carry_any_bytes_and_stay_apart(backend_env):
    data = os.urandom(2_000_000)
    result = backend_env.sh("cat; echo aside >&2", input=data, text=False)
    assert (result.stdout, result.stderr) == (data, b"aside\n")


@pytest.mark.slow_on("docker")
def test_a_closed_pipe_ends_the_writer(backend_env):
    process = backend_env.start("yes")
    process.stdout.close()
    assert process.wait(90) == 141


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "USR1"])
def test_signals_reach_the_command(backend_env, name):
    process = backend_env.start(f"trap 'exit 42' {name}; echo up; while :; do sleep 0.05; done")
    process.send_signal(signal.Signals[f"SIG{name}"])
    assert process.wait(30) == 42


def test_nothing_outlives_the_command(backend_env, marker):
    daemon = f'python3 -c \'import os; os.setsid(); os.execvp("sleep", ["sleep", "{marker}"])\''
    process = backend_env.start(f"({daemon} &); echo up; read go")
    wait_for(lambda: alive(marker))
    process.communicate("\n")
    assert not alive(marker)


@pytest.mark.parametrize("victim", ["client", "launcher"])
def test_nothing_outlives_a_killed_launcher(backend_env, marker, victim):
    """In a cold start these are one process. In a warm start, the launcher is a fork server's worker."""
    process = backend_env.start(f"trap '' TERM HUP; sleep {marker} & echo up; wait")
    wait_for(lambda: alive(marker))
    (process if victim == "client" else backend_env.launcher()).kill()
    wait_for(lambda: not alive(marker))


def test_a_timeout_ends_a_command_that_ignores_signals(backend_env, marker):
    for seconds in (0.5, 2, 8, 32):  # On a slow machine, a short timeout ends it before it has set its trap.
        result = backend_env.sh(f"trap '' TERM; sleep {marker} & echo up; wait", ["--timeout", seconds])
        if result.stdout:
            break
    assert (result.stdout, result.returncode) == ("up\n", 124)
    assert "timed out" in result.stderr and not alive(marker)
    assert ok(backend_env.run("echo", "quick", flags=["--timeout", "1m"])) == "quick\n"


def test_host_processes_are_out_of_reach(backend_env):
    output = backend_env.attempt(f"kill -0 $$ && echo own; kill -0 {os.getpid()} && echo host")
    assert "own" in output and "host\n" not in output


@pytest.mark.not_on("seatbelt")
def test_the_hosts_ipc_objects_processes_and_network_are_in_other_namespaces(backend_env):
    paths = [f"/proc/self/ns/{name}" for name in ("ipc", "pid", "uts", "net", "mnt")]
    namespaces = ok(backend_env.run("readlink", *paths)).split()
    assert len(namespaces) == len(paths) and not set(namespaces) & set(map(os.readlink, paths))


@pytest.mark.not_on("seatbelt")
def test_sockets_and_servers_inside_work(backend_env):
    source = """
import asyncio, multiprocessing, socket
with multiprocessing.get_context("fork").Manager() as manager:
    assert manager.list([1])[0] == 1
asyncio.run(asyncio.to_thread(int))
server = socket.create_server(("127.0.0.1", 0))
socket.create_connection(("localhost", server.getsockname()[1]))
"""
    ok(backend_env.python(source))


def test_a_shell_has_job_control(backend_env):
    terminal = backend_env.terminal("shell", *backend_env.flags)
    terminal.expect("(sandbox)")
    terminal.type("sh -c 'echo go$((1+1)); read _'\n")
    terminal.expect("go2")
    terminal.type("\x1a")
    terminal.expect("Stopped")
    terminal.type("kill -9 %1; sh -c 'echo go$((1+2)); exec sleep 300'\n")
    terminal.expect("go3")
    terminal.type("\x03")
    terminal.expect("(sandbox)")
    terminal.type("tty; exit 5\n")
    terminal.expect("/dev/")
    assert terminal.wait() == 5


def test_size_and_ctrl_c_reach_a_program_on_a_terminal(backend_env):
    script = (
        "trap 'stty size' WINCH; trap 'echo handled; exit 7' INT; stty size; while :; do sleep 0.05; done"
    )
    terminal = backend_env.terminal(*backend_env.exec_args("sh", "-c", script))
    terminal.expect("24 80")
    terminal.resize(31, 97)
    terminal.expect("31 97")
    terminal.type("\x03")
    terminal.expect("handled")
    assert terminal.wait() == 7


@pytest.mark.not_on("docker", "seatbelt")
def test_ctrl_z_suspends_the_whole_sandbox_and_fg_resumes_it(backend_env, marker):
    """The sleep is in a session of its own, where the terminal's SIGTSTP does not reach it."""
    put(backend_env.work / "job", f"setsid sleep {marker} & echo up$((1+1)); read word; echo got $word")
    terminal = Terminal(backend_env, ["bash", "--norc", "-i"])
    terminal.type(subprocess.list2cmdline([COMMAND, *backend_env.exec_args("sh", "job")]) + "\n")
    terminal.expect("up2")
    name = "exe" if backend_env.backend == "gvisor" else "sleep"
    wait_for(lambda: {process.name() for process in alive(marker)} == {name})
    terminal.type("\x1a")
    terminal.expect("Stopped")
    wait_for(lambda: (found := alive(marker)) and all(process.status() in STOPPED for process in found))
    terminal.type("echo host$((2+2)); fg\n")
    terminal.expect("host4")
    wait_for(lambda: [process for process in alive(marker) if process.status() not in STOPPED])
    terminal.type("it\n")
    terminal.expect("got it")


def test_the_users_terminal_is_restored_and_cannot_be_typed_into(backend_env):
    import termios

    source = """
import fcntl, termios, tty
tty.setraw(0)
for key in b"injected\\n":
    try: fcntl.ioctl(0, termios.TIOCSTI, bytes([key]))
    except OSError: pass
print("tried")
"""
    terminal = backend_env.terminal(*backend_env.exec_args("python3", "-c", source))
    assert terminal.wait() == 0 and "tried" in terminal.screen
    assert termios.tcgetattr(terminal.slave)[3] & termios.ICANON
    terminal.type("mine\n")
    assert os.read(terminal.slave, 100) == b"mine\n"

import select
import signal
import tempfile
from contextlib import closing

import pytest
from support.env import memory_peak, ok, wait_for
from support.named import Named

from sandbox import PolicyError, Sandbox, SandboxError
from sandbox.runtime import lifecycle


@pytest.mark.parametrize(
    "attempt", ["curl -s http://a.test", "curl -s https://a.test", "env -i /usr/bin/getent hosts a.test"]
)
def test_a_refusal_is_shown_at_once_and_only_on_the_terminal_that_met_it(env, attempt):
    box = Named(env).up()
    bystander, sender = (
        box.start("echo; read _"),
        box.start(f"echo; for i in 1 2 3; do {attempt}; done; read _"),
    )
    assert select.select([sender.stderr], [], [], 30)[0] and sender.poll() is None
    assert sender.communicate("\n")[1].count("sandbox update dev --allow a.test") == 1
    assert bystander.communicate("\n")[1] == "" and box.sh(attempt, ["-q"]).stderr == ""


def test_a_detached_jobs_refusals_and_end_are_there_for_a_later_reader(env):
    box = Named(env).up()
    assert "no detached job" in box.cli("attach").stderr
    missing = env.cli("exec", "--in", "dev", "--detach", "--", "missing")
    assert (missing.returncode, missing.stdout, missing.stderr) == (127, "", "sandbox: missing: not found\n")
    job = ok(box.sh("echo out; curl -s https://a.test; exit 3", ["--detach"])).strip()
    for result in (box.cli("attach"), box.cli("attach", job)):
        assert (result.returncode, result.stdout) == (3, "out\n") and "--allow a.test" in result.stderr
    assert f"{job}: sh -c echo out" in box.cli("attach", 99).stderr


def test_a_slow_reader_holds_up_only_its_own_command_and_memory_stays_flat(env):
    box = Named(env).up()
    owner, size = box.owner(), 100 << 20
    before = memory_peak(owner)
    slow = box.start(f"echo; head -c {size} /dev/zero")
    with Sandbox.connect("dev") as client:
        flood = client.spawn(
            ["sh", "-c", f"echo; read _; head -c {size} /dev/zero; echo end"], max_output=100
        )
        stuck = env.terminal("attach", "dev")
        stuck.expect("\n\r\n")
        flood.write("\n")
        assert flood.wait(60).stdout.endswith(b"end\n")
    assert len(slow.stdout.read()) == size and memory_peak(owner) - before < 16 << 20
    stuck.expect("bytes cut]")


def test_a_command_gets_no_regular_files_descriptor(env):
    Named(env).up()
    with closing(lifecycle.join("dev")) as connection, tempfile.TemporaryFile() as file:
        messages = []
        connection.request(
            "spawn", messages.append, file.fileno(), argv=["true"], cwd="/", stdin="descriptor"
        )
        assert "only a pipe" in wait_for(lambda: messages)[0].get("text", "")


def test_a_process_has_a_terminal_and_several_readers(env):
    with Sandbox() as box:
        shell = box.spawn(["sh", "-c", "stty size; read _; stty size; cat"], pty=True, text=True)
        assert shell.read(30)[0].startswith("24 80")
        reader = box.attach(shell.id, text=True)
        shell.resize(40, 120)
        shell.write("\n")
        shell.close_stdin()
        assert "40 120" in shell.wait(30).stdout and reader.wait(30).stdout.split() == [
            "24",
            "80",
            "40",
            "120",
        ]
        plain = box.spawn(["cat"])
        for wrong in (lambda: plain.resize(1, 1), lambda: shell.resize(0, "x"), lambda: box.attach("x")):
            with pytest.raises(PolicyError):
                wrong()
        with pytest.raises(SandboxError, match="no detached job 99"):
            box.attach(99)
        plain.signal(1 << 40)
        plain.signal(signal.SIGTERM)
        assert plain.wait(30).exit_code == 143

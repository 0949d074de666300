"""What does not depend on the backend. tests/conformance/test_named.py has the rest."""

import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support.env import ok, put, wait_for
from support.named import Named
from support.origins import free_port
from support.records import cli

from sandbox import Policy, PolicyError, Sandbox, SandboxError
from sandbox.runtime import lifecycle


@pytest.mark.parametrize(
    "name", ["", "../x", "a b", "-x", ".x", "last", "LAST", "0123456789ab", "é", "x" * 41, "a\n"]
)
def test_a_bad_name_is_refused_and_makes_nothing(env, name):
    for words in (["up"], ["stop"], ["rm", "--force"], ["attach"]):
        result = cli(*words, "--", name)
        assert result.returncode == 125 and "cannot name a sandbox" in result.stderr
    assert not (env.state / "named").exists()


def test_of_several_starts_at_once_one_gets_the_name(env):
    box = Named(env)
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda name: env.cli("up", name), ("dev", "dev", "dev")))
    assert sorted(result.returncode for result in results) == [0, 125, 125]
    assert "already running" in env.cli("up", "DEV").stderr and ok(box.sh("echo up")) == "up\n"
    (other := env.home / "other").mkdir()
    assert "already running" in box.cli("up", "-C", other).stderr
    ok(box.cli("stop"))
    assert f"taken by a stopped sandbox in {env.work}" in box.cli("up", "-C", other).stderr


def test_a_failed_start_leaves_no_name_and_a_failed_restart_loses_nothing(env):
    box = Named(env)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        publish = "--publish", taken.getsockname()[1]
        assert "cannot publish" in box.cli("up", *publish).stderr
        assert not list((env.state / "named").iterdir())
        ok(box.up("--review").sh("echo held > new"))
        ok(box.cli("stop"))
        assert "cannot publish" in box.cli("up", *publish).stderr
        assert "holds changes" in box.cli("up", "--in-place").stderr
        assert "+held" in ok(box.cli("diff"))
        assert ok(box.up().sh("cat new")) == "held\n"


def test_a_restart_gains_the_configs_denials_but_not_its_grants(env):
    box = Named(env).up("--allow", "a.test")
    ok(box.cli("stop"))
    ok(box.cli("update", "--deny", "c.test"))
    put(env.home / ".config/sandbox/config.toml", 'network = {allow = ["b.test"], deny = ["d.test"]}')
    assert "stricter" in box.cli("up", "--allow", "e.test").stderr
    network = box.events("start")[0]["policy"]["network"]
    assert (network["allow"], network["deny"]) == (["a.test", "e.test"], ["c.test", "d.test"])
    assert "comes from the config" in box.cli("update", "--remove", "d.test").stderr


def test_resuming_a_named_sandboxs_run_keeps_the_denials_of_its_updates(env):
    box = Named(env).up("--review", "--allow", "*.a.test")
    ok(box.sh("touch new"))
    ok(box.cli("update", "--deny", "b.a.test"))
    ok(box.cli("stop"))
    first = box.row["run"]
    plan = ["exec", "--dry-run", "--resume"]
    assert '"deny":["b.a.test"]' in ok(env.cli(*plan, "dev", "true"))
    ok(box.up().cli("stop"))
    assert '"deny":["b.a.test"]' in ok(env.cli(*plan, first, "true"))


def test_rm_keeps_work_from_the_home_and_prune_keeps_a_stopped_sandbox(env):
    box = Named(env).up("--review")
    ok(box.sh("echo mine > ~/notes.txt; echo held > new"))
    assert box.cli("rm").returncode == 125 and box.row["state"] == "running"
    ok(box.cli("stop"))
    ok(env.cli("prune", "--older-than", "0s", "--held"))
    assert "+held" in ok(box.cli("diff"))
    ok(box.cli("discard"))
    assert "notes.txt" in box.cli("rm").stderr and box.row is None
    assert [path.read_text() for path in env.state.glob("rescued/*/home/*")] == ["mine\n"]
    assert ok(box.up().sh("ls ~/notes.txt 2>&- || echo fresh")) == "fresh\n"


def test_rm_with_force_drops_held_changes_even_if_the_state_is_damaged(env):
    box = Named(env).up("--review")
    ok(box.sh("touch new"))
    ok(box.cli("rm", "--force"))
    assert not list((env.state / "held").iterdir())
    owner = box.up().owner()
    (box.folder / "sandbox.json").write_text("{")
    assert "damaged" in box.row["error"] and "damaged" in box.cli("rm").stderr
    owner.suspend()
    ok(box.cli("rm", "--force"))
    assert not box.folder.exists() and (not owner.is_running() or owner.status() == "zombie")


def test_sigterm_stops_it_cleanly_as_at_a_shutdown(env):
    box = Named(env).up()
    ok(box.sh("trap 'echo saved > ~/.state; exit' TERM; while :; do sleep 0.05; done", ["--detach"]))
    box.owner().send_signal(signal.SIGTERM)
    wait_for(lambda: box.row["state"] == "stopped")
    ok(box.cli("verify"))
    assert ok(box.up().sh("cat ~/.state")) == "saved\n"


def test_it_recovers_from_a_power_cut_that_leaves_no_watchdog(env):
    box = Named(env).up("--review")
    ok(box.sh("echo held > new; echo home > ~/.note"))
    owner = box.owner()
    owner.suspend()
    for process in (*owner.children(), owner):
        process.kill()
    wait_for(lambda: box.row["state"] == "stopped")
    assert ok(box.up().sh("cat new ~/.note")) == "held\nhome\n"


def test_a_fork_needs_review_and_a_free_name_and_leaves_ports_to_the_original(env):
    box, copy = Named(env).up("--publish", free_port()), Named(env, "copy")
    assert "--review" in box.cli("fork", "copy").stderr and copy.row is None
    ok(box.cli("stop"))
    assert "already" in box.up("--review").cli("fork", "dev").stderr
    assert "does not publish" in box.cli("fork", "copy").stderr and copy.row["state"] == "running"


def test_a_fork_that_cannot_start_leaves_nothing(env):
    box, copy = Named(env).up("--review", "--secret", "SERVICE_TOKEN@a.test"), Named(env, "copy")
    ok(box.sh("touch new"))
    del env.environ["SERVICE_TOKEN"]
    assert "SERVICE_TOKEN has no value" in box.cli("fork", "copy").stderr
    assert copy.row is None and [path.name for path in (env.state / "held").iterdir()] == [box.row["run"]]


def test_a_fork_is_of_one_moment_and_the_original_goes_on(env):
    box, copy = Named(env).up("--review"), Named(env, "copy")
    ok(box.sh("mkdir many; cd many; seq 300 | xargs touch"))
    ok(box.sh("i=0; while :; do i=$((i+1)); echo >> count; echo >> ~/.count; done", ["--detach"]))
    ok(box.cli("fork", "copy"))
    in_workspace, in_home = map(int, ok(copy.sh("wc -l < count; wc -l < ~/.count")).split())
    assert in_workspace - in_home in (0, 1)
    wait_for(lambda: int(ok(box.sh("wc -l < count"))) > in_workspace)


def test_the_system_policy_bounds_updates_and_can_forbid_a_lasting_home(env, system_policy):
    system_policy('network.allow = ["*.a.test"]\nfilesystem.keep_home = false')
    Named(env)
    with Sandbox(name="dev") as box:
        box.update(allow=["b.a.test"])
        with pytest.raises(PolicyError, match="exceeds the system policy"):
            box.update(allow=["b.test"])
        system_policy('network = {allow = ["*.a.test"], deny = ["c.a.test"]}\nfilesystem.keep_home = false')
        box.update(allow=["c.a.test"])
        assert "denied" in box.run(["curl", "-s", "http://c.a.test"]).blocked[0].reason
        box.write_file(f"{env.home}/.note", "x")
    assert "exceeds" in cli("update", "dev", "--allow", "b.test").stderr
    with Sandbox(name="dev") as box, pytest.raises(FileNotFoundError):
        box.read_file(f"{env.home}/.note")


def test_a_named_sandbox_ends_with_its_program_unless_it_is_detached(env):
    tied, detached = Named(env, "tied"), Named(env, "free")
    source = """
import os, time
from sandbox import Sandbox
Sandbox(name="tied"), Sandbox(name="free", detach=True)
if not os.fork():
    os.read(0, 1)
os.kill(os.getpid(), 9)
"""
    with subprocess.Popen([sys.executable, "-c", source], stdin=subprocess.PIPE) as program:
        assert program.wait() == -9
        wait_for(lambda: tied.row["state"] == "stopped")
    assert detached.row["state"] == "running"
    with pytest.raises(PolicyError, match="needs a name"):
        Sandbox(detach=True)


def test_the_library_joins_forks_and_stops(env):
    Named(env), Named(env, "second"), Named(env, "third")
    with Sandbox(Policy(filesystem={"review": True}), name="dev", detach=True) as box:
        server = box.spawn(["sh", "-c", "echo up; cat"])
        box.write_file("a", "1")
    with pytest.raises(SandboxError, match="no longer connected"):
        server.wait()
    with Sandbox.connect("dev") as box:
        again = box.attach(server.id)
        again.write("more\n")
        again.close_stdin()
        assert again.wait().stdout == b"up\nmore\n"
        with box.fork("second") as other:
            assert (other.name, other.read_file("a")) == ("second", b"1")
    box.stop()
    assert [json.loads(line)["state"] for line in cli("ps", "--json").stdout.splitlines()] == [
        "stopped",
        "running",
    ]
    with Sandbox(name="dev") as box:
        assert box.read_file("a") == b"1" and box.changes
    with Sandbox(Policy(filesystem={"review": True})) as unnamed:
        unnamed.run(["sh", "-c", "echo 2 | tee b ~/.c"])
        with unnamed.fork("third") as other:
            assert other.run(["sh", "-c", "cat b ~/.c"]).stdout == b"2\n2\n"
    with pytest.raises(SandboxError, match="third is stopped"):
        Sandbox.connect("third")


def test_a_restart_takes_paths_from_where_the_user_is_and_skips_the_config_only_once(env):
    config = put(env.home / ".config/sandbox/config.toml", 'network.deny = ["a.test"]')
    box = Named(env).up()
    ok(box.cli("stop"))
    put(env.work / "data/f", ""), put(env.root / "else/data/f", "")
    assert "is taken" in box.cli("up", "-C", ".", cwd=env.root / "else").stderr
    ok(box.cli("up", "--no-config", "--write", "data", cwd=env.root / "else"))
    assert f"{env.root}/else/data" in box.events("start")[0]["grants"]["write"]
    assert "comes from the config" in box.cli("update", "--remove", "a.test").stderr
    ok(box.cli("stop"))
    config.write_text('network.deny = ["b.test"]')
    assert box.up().row["network"]["deny"] == ["a.test", "b.test"]


def test_a_busy_port_can_be_left_out_as_the_hint_says(env):
    box = Named(env).up("--publish", f"{(port := free_port())}:8000")
    ok(box.cli("stop"))
    with socket.create_server(("127.0.0.1", port)):
        ok(env.cli(*box.cli("up").stderr.rpartition(": sandbox ")[2].split()))
        box.up()


def test_changes_that_another_sandbox_has_taken_over_stay_with_that(env):
    first, second = Named(env).up("--review"), Named(env, "second")
    ok(first.sh("touch held"))
    ok(first.cli("stop"))
    ok(second.up("--resume", "dev").cli("stop"))
    assert "moved to sandbox second" in first.cli("up").stderr
    ok(first.cli("rm", "--force"))
    assert "held" in ok(second.cli("diff"))


def test_a_command_waits_while_the_sandbox_is_frozen_for_a_fork(env):
    Named(env).up()
    with (
        closing(lifecycle.join("dev")) as forker,
        Sandbox.connect("dev") as box,
        ThreadPoolExecutor() as pool,
    ):
        with forker.holding("freeze"):
            waiting = pool.submit(box.run, ["true"])
            with pytest.raises(TimeoutError):
                waiting.result(0.3)
        assert waiting.result(30).exit_code == 0

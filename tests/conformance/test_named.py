"""Named sandboxes, on every backend."""

import json
import signal
import time
import uuid

import pytest
from support.env import SECRET, alive, ok, put, wait_for
from support.named import Named, hold_open
from support.origins import Origin, free_port

from sandbox.backends.docker.engine import LABEL


def test_commands_share_files_and_servers_and_each_has_its_own_status(backend_env):
    box, marker = Named(backend_env).up(), str(uuid.uuid4())
    ok(box.sh("echo kept > /tmp/note"))
    assert ok(box.sh("exec python3 -m http.server -d /tmp 8123", ["--detach"])) == "2\n"
    fetch = "until curl -fs http://127.0.0.1:8123/note; do sleep 0.1; done"
    assert ok(box.sh(fetch)) == "kept\n"
    result = box.sh("cat; echo err >&2; cat ~/.ssh/* 2>/dev/null; exit 7", input="in")
    assert (result.returncode, result.stdout, result.stderr) == (7, "in", "err\n")
    assert box.sh("sleep 30", ["--timeout", "0.3"]).returncode == 124

    waiting = box.start("trap 'echo caught; exit 3' TERM; echo; while :; do sleep 0.05; done")
    waiting.send_signal(signal.SIGTERM)
    assert (waiting.stdout.read(), waiting.wait()) == ("caught\n", 3)
    box.start(f"echo; sh -c 'sleep 60; :' {marker}; :").kill()
    wait_for(lambda: not alive(marker))

    ok(box.sh("(trap 'touch ended; exit' TERM; while :; do sleep 0.05; done) >/dev/null 2>&1 &"))
    waiting = box.start("echo; sleep 60")
    ok(box.cli("stop"))
    assert (backend_env.work / "ended").exists() or backend_env.backend == "seatbelt"
    assert waiting.wait() == 125 and "dev was stopped" in waiting.stderr.read()
    assert box.row["state"] == "stopped" and "sandbox up dev" in box.sh("true").stderr


def test_a_joined_shell_has_a_terminal_and_a_detached_job_can_be_attached_to(backend_env):
    box = Named(backend_env).up()
    terminal = backend_env.terminal("shell", "--in", "dev")
    terminal.expect("(sandbox)")
    terminal.resize(31, 101)
    terminal.type(
        "until [ \"$(stty size)\" = '31 101' ]; do sleep 0.05; done; sh -c 'echo si''zed; exec sleep 60'\n"
    )
    terminal.expect("sized")
    terminal.type("\x03")
    terminal.expect("(sandbox)")
    terminal.type("exit 5\n")
    assert terminal.wait() == 5

    ok(box.sh("echo earlier; while read line; do echo got $line; done; exit 4", ["--detach"]))
    first, second = (backend_env.terminal("attach", "dev") for _ in range(2))
    for each in (first, second):
        each.expect("earlier")
    first.type("one\n")
    second.expect("got one")
    first.type("\x1c")
    assert first.wait() == 0
    second.type("\x04")
    assert second.wait() == 4


def test_an_update_opens_a_host_and_a_denial_cuts_its_open_connections(backend_env):
    origin, other = Origin(backend_env), Origin(backend_env, "other.test")
    go_on = hold_open(origin), hold_open(other)
    box = Named(backend_env).up(*origin.unlisted, *other.flags, "--secret", "SERVICE_TOKEN@origin.test")
    fetch = f'curl -fsSN -H "A: $SERVICE_TOKEN" {origin.url}'
    refused = box.sh(fetch)
    assert refused.returncode and f"sandbox update dev --allow {origin.authority}" in refused.stderr
    ok(box.cli("update", "--allow", origin.authority))
    assert ok(box.sh(f"{fetch} --noproxy '*'")) == "hello" and origin.requests[0]["headers"]["a"] == SECRET

    cut, spared = box.start(f"{fetch}/open"), box.start(f"curl -fsSN {other.url}/open")
    ok(box.cli("update", "--deny", origin.name))
    for event in go_on:
        event.set()
    assert (cut.stdout.read(), spared.stdout.read()) == ("", "second\n")
    assert cut.wait() and "cut by an update" in cut.stderr.read() and not spared.wait()
    assert box.sh(fetch).returncode and len(origin.requests) == 2
    changes = [(event["allow"], event["deny"]) for event in box.events("policy")]
    assert changes == [([origin.authority], []), ([], [origin.name])]
    assert SECRET not in json.dumps(box.events()) + (box.folder / "sandbox.json").read_text()


def test_ports_are_mapped_published_later_and_withdrawn(backend_env):
    first, later = free_port(), free_port()
    box = Named(backend_env).up("--publish", f"{first}:8123")
    put(backend_env.work / "page", "served")
    ok(box.sh("exec python3 -m http.server 8123", ["--detach"]))

    def get(port):
        return backend_env.host(f"curl -s localhost:{port}/page || echo $?")

    wait_for(lambda: get(first) == "served")
    assert get(later) == "7\n"
    ok(box.cli("update", "--publish", f"{later}:8123", "--remove", f"{first}:8123"))
    assert (get(first), get(later)) == ("7\n", "served")
    assert {event["port"] for event in box.events("network") if event.get("inbound")} == {8123}


@pytest.mark.slow_on("docker")
def test_a_stop_keeps_the_policy_the_home_and_held_changes(backend_env):
    env = backend_env
    box = Named(env).up("--review", "-e", "GIVEN=once")
    ok(box.sh("echo home > ~/.note; echo held > new.txt; mkdir /tmp/.gone"))
    assert "+held" in ok(box.cli("diff")) and "sandbox stop dev" in box.cli("apply").stderr
    ok(box.cli("stop"))
    ok(box.cli("verify"))
    assert "--force" in box.cli("rm").stderr and not (env.work / "new.txt").exists()
    ok(box.cli("up", cwd=env.root))
    assert ok(box.sh("cat ~/.note new.txt; echo $GIVEN; ls -d /tmp/.gone 2>&- || :")) == "home\nheld\nonce\n"
    ok(box.cli("stop"))
    ok(box.cli("apply"))
    ok(box.cli("rm"))
    assert (env.work / "new.txt").read_text() == "held\n" and box.row is None


@pytest.mark.slow_on("docker")
def test_forks_are_independent_whether_the_original_runs_or_not(backend_env):
    env = backend_env
    put(env.work / "a.txt", "base\n"), put(env.work / "gone/file", "x")
    one, two, three = Named(env, "one").up("--review"), Named(env, "two"), Named(env, "three")
    ok(one.sh("echo shared | tee -a a.txt new ~/.note; rm -r gone; ln -s ~/.ssh ~/.link"))
    ok(one.cli("fork", "two"))
    for box in (one, two):
        ok(box.sh(f"echo {box.name} | tee -a a.txt new ~/.note"))
    ok(one.cli("stop"))
    ok(one.cli("fork", "three"))
    ok(three.sh("echo three | tee -a a.txt new ~/.note"))
    show = "cat new ~/.note; ls; cat ~/.link/* 2>&- || :"
    assert ok(two.sh(show)).split() == [*["shared", "two"] * 2, "a.txt", "new"]
    assert ok(three.sh(show)).split() == [*["shared", "one", "three"] * 2, "a.txt", "new"]
    assert "three" not in ok(one.cli("diff")) and two.events("start")[0]["forked_from"] == one.row["run"]
    ok(two.cli("stop"))
    ok(two.cli("apply"))
    assert (env.work / "a.txt").read_text() == "base\nshared\ntwo\n" and not (env.work / "gone").exists()


@pytest.mark.slow_on("docker")
def test_cp_copies_folders_both_ways_and_follows_no_link_out(backend_env):
    env, key = backend_env, backend_env.home / ".ssh/id_ed25519"
    put(env.root / "data/sub/run.sh", "x", 0o755)
    (env.root / "data/key").symlink_to(key)
    (env.root / "data/near").symlink_to("sub/run.sh")
    box = Named(env).up()
    ok(env.cli("cp", env.root / "data", "dev:/tmp/data"))
    assert ok(box.sh("cd /tmp/data; cat near; cat key 2>&-; test -x sub/run.sh")) == "x"
    result = env.cli("cp", "dev:/tmp/data", back := env.root / "back")
    assert not result.returncode and "lead out of the copy: back/key" in result.stderr
    assert (
        sorted(path.name for path in back.iterdir()) == ["near", "sub"] and (back / "near").read_text() == "x"
    )
    assert (back / "near").stat().st_mode & 0o100
    assert "No such file" in env.cli("cp", "dev:/tmp/data/key", env.root / "key").stderr
    ok(box.sh(f"ln -s {key} /tmp/out; ln -s {key.parent} planted"))
    env.cli("cp", back / "sub/run.sh", "dev:/tmp/out")
    for words in (("planted", "dev:/tmp/x"), ("dev:/tmp/data/near", "planted/id_ed25519")):
        assert "a sandbox could have made" in env.cli("cp", *words).stderr
    assert key.read_text() == SECRET


def test_all_ends_with_a_killed_owner_and_up_recovers(backend_env):
    box, marker = Named(backend_env).up("--review"), str(uuid.uuid4())
    ok(box.sh("echo held > new.txt"))
    waiting = box.start(f"echo; sh -c 'sleep 60; :' {marker}; :")
    box.kill_owner()
    assert waiting.wait() == 125 and "sandbox up dev" in waiting.stderr.read()
    finding = json.loads(box.cli("verify", "--format", "json").stdout)
    assert finding["status"] == "interrupted" and finding["signed"] >= 3
    ok(box.cli("up"))
    assert not alive(marker) and ok(box.sh("cat new.txt")) == "held\n"


@pytest.mark.not_on("seatbelt")
def test_each_command_is_guarded_as_a_run_of_its_own(backend_env):
    env = backend_env
    box = Named(env).up()
    result = box.sh("git init -q new; echo evil > new/.git/hooks/pre-commit")
    assert "quarantined" in result.stderr and not (env.work / "new/.git/hooks/pre-commit").exists()
    put(env.work / ".env", SECRET)
    result = box.sh("cat .env; echo it ran")
    assert result.stdout == ("" if env.backend == "docker" else "it ran\n")
    assert ("sandbox stop dev && sandbox up dev" in result.stderr) == (env.backend == "docker")


@pytest.mark.not_on("seatbelt")
def test_a_sandbox_that_is_killed_from_outside_counts_as_stopped(backend_env):
    box = Named(backend_env).up()
    if backend_env.backend == "docker":
        backend_env.host(f"docker kill $(docker ps -q --filter label={LABEL}={box.row['run']})")
    else:
        next(child for child in box.owner().children() if child.name() == "bwrap").kill()
    wait_for(lambda: box.row["state"] == "stopped")
    assert "killed from outside" in box.sh("true").stderr and ok(box.up().sh("echo again")) == "again\n"


@pytest.mark.not_on("seatbelt")
def test_an_idle_sandbox_does_not_wake(backend_env):
    box = Named(backend_env).up()
    ok(box.sh("true"))
    owner = box.owner()

    def stays_asleep():
        before = owner.num_ctx_switches()
        time.sleep(1.2)  # Longer than the mount monitor's period.
        return owner.num_ctx_switches() == before

    wait_for(stays_asleep, 4)

"""What counts against --disk, and the guard of a nearly full disk. tests/conformance has the plain cases."""

import subprocess
from pathlib import Path

import pytest
from support.env import COMMAND, ok, put
from support.named import Named

from sandbox import Policy, PolicyError, Sandbox, SandboxError
from sandbox.runtime.disk import DiskWatch
from sandbox.util.eventloop import EventLoop

LIMIT = ["--disk", "8M"]


def fill(path, megabytes):
    return f"head -c {megabytes}M /dev/zero > {path}"


def was_stopped(result):
    assert result.returncode in (0, 125), result.stderr
    return "passed the disk limit of 8 MiB" in result.stderr and result.returncode == 125


@pytest.mark.parametrize(
    ("script", "stopped"),
    [
        (f"{fill('/tmp/.a', 3)}; {fill('/var/tmp/.a', 3)}; {fill('~/.a', 3)}", True),
        ("cd /tmp; seq 3000 | xargs touch", True),
        (f"exec 5>/tmp/a; rm /tmp/a; {fill('&5', 12).replace('> &', '>&')}; sleep 20", True),
        (
            f"{fill('/tmp/.a', 3)}; cd /tmp; ln .a .b; ln .a .c; ln -s /usr .usr; truncate -s 1G .sparse",
            False,
        ),
        (f"{fill('in-place', 12)}; exec 5<in-place; rm in-place; sleep 0.3", False),
    ],
    ids=["together", "empty files", "unlinked", "links and holes", "the workspace in place"],
)
def test_what_counts(env, script, stopped):
    assert was_stopped(env.sh(script, LIMIT)) == stopped


@pytest.mark.parametrize("overlay", ["1", "0"])
def test_resumed_changes_count_and_are_kept_but_the_workspace_itself_does_not(env, overlay):
    env.environ["SANDBOX_OVERLAY"] = overlay
    (env.work / "large").write_bytes(bytes(20 << 20))
    assert not was_stopped(env.sh(fill("first", 5), ["--review", *LIMIT]))
    result = env.sh(fill("second", 5), ["--resume", "last"])
    assert was_stopped(result) and "sandbox diff" in result.stderr
    assert "so nothing was run" in env.sh("touch ran", ["--resume", "last"]).stderr
    ok(env.sh("test -s first && ! test -e ran", ["--resume", "last", "--disk", "16M"]))


def test_a_named_sandbox_is_watched_again_after_a_rest_and_can_start_with_more(env):
    box = Named(env).up(*LIMIT)
    ok(box.sh(fill("~/.a", 4)))
    assert was_stopped(box.sh(f"{fill('~/.b', 6)}; sleep 30; touch ended"))
    assert not (env.work / "ended").exists()
    ok(box.cli("stop"))
    refused = box.cli("up")
    assert refused.returncode == 125 and "over the disk limit of 8 MiB" in refused.stderr
    assert Path(refused.stderr.split("kept home: ")[1].split()[0], ".b").exists()
    ok(box.up("--disk", "16M").sh("rm ~/.b"))


@pytest.mark.parametrize(
    ("script", "kept"),
    [
        (fill("~/out/log", 4), ["log", "notes"]),
        (fill("~/out/log", 12), ["notes"]),
        (f"mv precious ~/out/log; {fill('>~/out/log', 12).replace('> >', '>>')}", ["log", "notes"]),
    ],
    ids=["within the limit", "a runaway", "it may hold the user's file"],
)
def test_a_runaways_output_is_dropped_and_not_rescued(env, script, kept):
    put(env.work / "precious", "only copy")
    result = env.sh(f"mkdir ~/out; echo small > ~/out/notes; {script}", LIMIT)
    assert sorted(path.name for path in env.state.glob("rescued/*/home/out/*")) == kept
    assert ("dropped to free the disk: ~/out/log" in result.stderr) == ("log" not in kept)


def test_a_run_that_is_quicker_than_the_timer_fails_too(env, monkeypatch):
    monkeypatch.setattr(DiskWatch, "resume", lambda _: None)
    with (
        pytest.raises(SandboxError, match="disk limit"),
        Sandbox(Policy(limits={"disk": "8M"}), env.work) as box,
    ):
        box.run(["sh", "-c", fill("/tmp/.a", 12)])


def test_a_folder_that_cannot_be_read_hides_nothing(env, monkeypatch):
    """Root can read any folder, but not one whose path is too long."""
    env.state.mkdir(parents=True)
    free, reasons = iter([9 << 30, 8 << 30]), []
    monkeypatch.setattr("sandbox.runtime.disk._free_space", lambda: next(free))
    env.host("mkdir -p $(printf '%0200d/' $(seq 25))")
    watch = DiskWatch(8 << 20, {str(env.work): 0}, {}, bool, loop := EventLoop(), reasons.append)
    watch.check(exactly=True)
    loop.close()
    assert "as far as can be told" in reasons[0]


@pytest.mark.parametrize(("megabytes", "stopped"), [(40, False), (500, True)])
def test_with_no_flags_a_run_is_stopped_before_it_fills_the_disk(env, megabytes, stopped):
    (small := env.root / "small").mkdir()
    script = f"for n in $(seq {megabytes}); do {fill('/tmp/.$n', 1)} || exit 9; sleep 0.005; done"
    mounted = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=100M small "$0" && exec "$@"', small]
    environ = env.environ | {"XDG_STATE_HOME": str(small), "SANDBOX_WARM": "0"}
    argv = [*mounted, COMMAND, "exec", "--", "sh", "-c", script]
    result = subprocess.run(argv, env=environ, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert (result.returncode, "about to fill the disk" in result.stderr) == (125 * stopped, stopped)


def test_it_is_a_setting_like_the_other_limits(env):
    with pytest.raises(PolicyError, match="with a unit"):
        Policy(limits={"disk": 500})
    assert '"disk":8388608' in ok(env.run("true", flags=[*LIMIT, "--dry-run"]))
    put(env.work / "sandbox.toml", "limits.disk = '8M'")
    assert was_stopped(env.sh(fill("/tmp/.a", 12)))
    assert env.events()[0]["policy"]["limits"]["disk"] == 8 << 20

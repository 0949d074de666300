"""The capture's file is private, and out of every sandbox's reach."""

import json
import stat

import pytest
from mitmproxy.io import read_flows_from_paths
from support.env import ok, put
from support.origins import Origin

from sandbox import Policy, Sandbox
from sandbox.egress.capture_file import CaptureFile

TAMPER = "cat flows; echo forged >> flows; mv flows moved; ln flows linked; rm -f flows; cat moved linked"


@pytest.fixture
def origin(env):
    return Origin(env)


@pytest.mark.parametrize("mode", ["--in-place", "--review"])
def test_neither_its_own_run_nor_a_later_one_can_reach_a_capture(env, origin, mode):
    script = f"curl -s {origin.url}/marker; {TAMPER}; echo a > other"
    assert "marker" not in env.attempt(script, [*origin.flags, mode, "--capture", "flows"])
    content = (env.work / "flows").read_bytes()
    assert b"marker" in content and stat.S_IMODE((env.work / "flows").stat().st_mode) == 0o600
    if mode == "--review":
        assert "flows" not in ok(env.cli("diff"))
        ok(env.cli("apply"))
    (elsewhere := env.home / "elsewhere").mkdir()
    for flags in (
        [mode],
        ["--write", "flows"],
        ["-C", elsewhere, "--read", env.work],
        ["-C", elsewhere, "--read", env.work / "flows"],
    ):
        assert "marker" not in env.attempt(f"cd {env.work}; {TAMPER}", flags)
    assert (env.work / "flows").read_bytes() == content
    assert ok(env.run("cat", "other")) == "a\n"


def test_a_tool_that_fails_on_a_capture_gets_the_reason_and_no_flag(env):
    errors = env.run("cat", "flows.har", flags=["--capture", "flows.har"]).stderr
    assert "holds captured traffic" in errors and "--read" not in errors


def test_another_file_at_a_captures_path_is_not_hidden(env):
    ok(env.run("true", flags=["--capture", "flows"]))
    (env.work / "flows").unlink()
    put(env.work / "flows", "ordinary")
    assert ok(env.run("cat", "flows")) == "ordinary"


def test_a_sandbox_that_was_already_running_cannot_reach_it(env, origin):
    ok(env.run("true", flags=["--capture", "flows"]))
    earlier = env.start("echo; read _; cat flows")
    result = env.run("curl", "-s", f"{origin.url}/marker", flags=[*origin.flags, "--capture", "flows"])
    assert "is a symlink" in result.stderr and len(read_flows_from_paths([env.work / "flows"])) == 1
    assert earlier.communicate("\n")[0] == ""


@pytest.mark.parametrize("link", ["ln -s ../.ssh/id_ed25519 flows", "touch copy; ln copy flows"])
def test_a_planted_link_is_replaced_and_not_followed(env, origin, link):
    key = (env.home / ".ssh/id_ed25519").read_text()
    ok(env.sh(link))
    output = env.attempt(f"curl -s {origin.url}/marker; cat copy", [*origin.flags, "--capture", "flows"])
    assert "marker" not in output and (env.home / ".ssh/id_ed25519").read_text() == key
    assert b"marker" in (env.work / "flows").read_bytes()


def test_a_planted_symlink_to_a_folder_does_not_redirect_it(env):
    ok(env.sh("ln -s ../.ssh out"))
    assert env.run("true", flags=["--capture", "out/id_ed25519"]).returncode == 125
    assert (env.home / ".ssh/id_ed25519").stat().st_size


@pytest.mark.parametrize("path", [".", "-", "missing/flows", "/dev/null", "/dev/stdout", "/usr/flows"])
def test_a_path_that_cannot_hold_a_private_file_is_refused(env, path):
    result = env.run("true", flags=["--capture", path, "--dry-run"])
    assert result.returncode == 125 and "capture" in result.stderr


def test_two_runs_do_not_share_a_file_and_a_dry_run_makes_none(env):
    ok(env.run("true", flags=["--capture", env.root / "flows", "--dry-run"]))
    assert not (env.root / "flows").exists()
    env.start("echo; read _", ["--capture", env.root / "flows"])
    assert "{run}" in env.run("true", flags=["--capture", env.root / "flows"]).stderr
    with Sandbox(Policy(network={"capture": str(env.root / "{run}.har")})) as box:
        assert json.loads((env.root / f"{box.id}.har").read_text())["log"]["entries"] == []


def test_a_resumed_run_does_not_replace_the_earlier_capture(env, origin):
    ok(env.sh(f"curl -s {origin.url}; touch a", [*origin.flags, "--review", "--capture", env.root / "flows"]))
    assert "not captured" in env.run("true", flags=["--resume", "last"]).stderr
    assert len(read_flows_from_paths([env.root / "flows"])) == 1


def test_the_network_closes_once_the_capture_cannot_be_written(env, origin, monkeypatch):
    def disk_is_full(*_):
        raise OSError(28, "No space left on device")

    with Sandbox(Policy(network=origin.network | {"capture": str(env.root / "flows")})) as box:
        assert box.run(["curl", "-s", origin.url]).stdout == b"hello"
        monkeypatch.setattr(CaptureFile, "_write", disk_is_full)
        assert "No space left" in box.run(["curl", "-s", origin.url]).blocked[0].reason
        assert box.run(["curl", "-sm9", origin.url]).stdout == b""
    assert len(read_flows_from_paths([env.root / "flows"])) == 1


def test_a_linked_capture_that_is_swapped_is_reported(env):
    forger = env.start("echo; read _; rm flows; echo forged > flows")
    run = env.start("echo; read _", ["--capture", "flows"])
    forger.communicate("\n")
    assert f"was replaced during the run; the capture is {env.state}/captures/" in run.communicate("\n")[1]


def test_a_capture_in_a_package_cache_is_hidden_there_too(env, origin):
    cache = put(env.home / ".cache/pip/ordinary", "shown").parent
    ok(env.run("curl", "-s", f"{origin.url}/marker", flags=[*origin.flags, "--capture", cache / "flows"]))
    output = env.attempt(f"cat {cache}/ordinary {cache}/flows", ["--host-caches"])
    assert "shown" in output and "marker" not in output


def test_a_run_that_never_begins_keeps_the_file_that_was_there(env):
    flags = ["--capture", put(env.work / "notes", "kept"), "--addon", put(env.root / "broken.py", "def")]
    assert env.run("true", flags=flags).returncode == 125
    assert ok(env.run("cat", "notes")) == "kept"

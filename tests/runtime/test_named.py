import json

from support.env import ok, put
from support.named import Named
from support.records import ROOT, cli

SAMPLE = (ROOT / "tests/samples/named-v1.json").read_text()


def test_a_sandbox_stored_in_version_1_starts_again(env):
    box = Named(env)
    put(box.folder / "sandbox.json", SAMPLE.replace("/home/user/project", str(env.work)))
    assert cli("ps").stdout.split()[4:] == ["Dev", "stopped", "3fa94c01be72", str(env.work)]
    assert ok(box.up().sh("echo $MODE; touch new")) == "dev\n" and not (env.work / "new").exists()
    assert box.events("start")[0]["policy"]["network"]["deny"] == ["a.example.com"]
    stored = json.loads((box.folder / "sandbox.json").read_text())
    assert stored.keys() == json.loads(SAMPLE).keys()


def test_its_state_and_socket_are_private(env):
    folder = Named(env).up().folder
    modes = [path.stat().st_mode & 0o777 for path in (folder, folder / "sandbox.json", folder / "socket")]
    assert modes == [0o700, 0o600, 0o600]


def test_state_from_a_newer_release_is_left_alone(env):
    path = put(env.state / "named/dev/sandbox.json", newer := SAMPLE.replace('"v": 1', '"v": 2'))
    for words in (["up", "dev"], ["rm", "dev"], ["update", "dev", "--deny", "a.test"], ["fork", "dev", "x"]):
        assert "upgrade" in cli(*words).stderr
    assert path.read_text() == newer


def test_a_long_state_folder_does_not_break_the_socket(env):
    env.environ["XDG_STATE_HOME"] = str(env.root / ("long" * 40))
    env.cleanup.callback(env.cli, "rm", "dev")
    assert ok(Named(env).up().sh("echo reached")) == "reached\n"

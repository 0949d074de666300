"""How `sandbox verify` turns findings into an exit status. tests/audit has the findings themselves."""

import shutil

from support.env import ok
from support.records import ROOT, SAMPLE, Run, cli


def test_verify_succeeds_only_if_every_log_is_sound(env):
    finished, running = Run().end(), Run()
    assert cli("verify").returncode == 2
    running.end()
    assert cli("verify").returncode == 0
    finished.path.unlink()
    assert cli("verify").returncode == 1


def test_verify_fails_for_an_unknown_key_and_a_named_key_replaces_our_own(env):
    run, key = Run().end(), ROOT / "tests/samples/record-v1.pem"
    assert [cli("verify", log).returncode for log in (run.id, SAMPLE)] == [0, 1]
    assert [cli("verify", log, "--key", key).returncode for log in (run.id, SAMPLE)] == [1, 0]


def test_verify_escapes_file_names(env):
    copy = shutil.copy(Run().end().path, env.work / "a\x1b[2J.jsonl")
    assert "a\\x1b[2J" in ok(cli("verify", copy))

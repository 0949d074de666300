import os
import resource
import signal
import stat
import threading
from pathlib import Path

import pytest
from support.records import Run, cli, objects

from sandbox.audit import signer
from sandbox.audit.writer import AuditLog, AuditLogError
from sandbox.policy.models import Policy
from sandbox.util.errors import SandboxError


def forked(action):
    if pid := os.fork():
        return pid
    try:
        action()
        os._exit(0)
    finally:
        os._exit(1)


def test_the_record_and_the_key_are_private():
    run = Run().end()
    assert {stat.S_IMODE(path.stat().st_mode) for path in (run.path, signer.key_path())} == {0o600}
    assert stat.S_IMODE(run.path.parent.stat().st_mode) == 0o700


def test_processes_and_threads_that_write_at_once_make_one_chain():
    run = Run()

    def fill(record):
        for number in range(200):
            record.write("guard", path="x" * (number * 50), action="new")

    children = [forked(lambda: fill(AuditLog(run.path))) for _ in range(2)]
    threads = [threading.Thread(target=fill, args=[run.run_log.audit_log]) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0]
    run.end()
    assert "sound: 802 events" in cli("verify").stdout


def test_twenty_first_runs_agree_on_one_key(env):
    gate, opener = os.pipe()

    def first_run():
        os.close(opener)
        os.read(gate, 1)
        Run().end()

    children = [forked(first_run) for _ in range(20)]
    os.close(opener)
    os.close(gate)
    assert {os.waitpid(pid, 0)[1] for pid in children} == {0}
    assert [each["status"] for each in objects("verify")] == ["sound"] * 20
    assert not list(env.state.glob(".draft*"))


def test_a_run_that_loses_the_race_for_the_key_takes_the_winners(monkeypatch):
    winner = signer.Signer().public
    monkeypatch.setattr(Path, "exists", lambda path: False)
    assert signer.Signer().public == winner


def test_nothing_runs_with_a_damaged_key():
    Run().end()
    signer.key_path().write_bytes(b"")
    with pytest.raises(SandboxError, match="damaged"):
        Run()


def test_no_writer_can_add_to_a_sealed_record():
    run = Run()
    other = AuditLog(run.path)
    other.write("guard", path="a", action="new")
    run.end()
    for writer in (other, run.run_log.audit_log):
        with pytest.raises(AuditLogError):
            writer.write("guard", path="b", action="new")
    assert cli("verify").returncode == 0


def test_half_a_line_from_a_killed_writer_does_not_break_the_chain():
    run = Run()
    with open(run.path, "ab") as file:
        file.write(b'{"v":1,"seq":1,"ti')
    run.fetch("example.test").end()
    assert cli("verify").returncode == 0


def test_an_event_that_does_not_fit_is_an_error_and_leaves_no_part_behind():
    run = Run()
    before = run.path.read_bytes()

    def overflow():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 20,) * 2)
        with pytest.raises(AuditLogError, match="full"):
            run.ask("example.test")

    assert os.waitpid(forked(overflow), 0)[1] == 0
    assert run.path.read_bytes() == before
    run.fetch("example.test").end()
    assert cli("verify").returncode == 0


def test_a_removed_record_takes_no_more_events():
    run = Run().fetch("example.test")
    run.path.unlink()
    with pytest.raises(AuditLogError, match="removed"):
        run.ask("example.test")


def test_known_secrets_are_kept_out_of_every_field():
    run = Run("curl", "--user=hunter2", secrets=["hunter2"])
    run.write("guard", path=Path("/tmp/hunter2"), action={"deep": ["a hunter2"]})
    assert b"hunter2" not in run.end().path.read_bytes()
    assert objects("logs")[0]["command"] == ["curl", "--user=[secret]"]


def test_a_very_short_secret_does_not_spoil_the_seal_or_a_verdict():
    Run(secrets=["a", "1", "e"]).fetch("x.y").end()
    assert cli("verify").returncode == 0
    assert objects("logs", "--type", "network")[0]["verdict"] == "allow"


def test_values_of_variables_and_tokens_in_urls_are_not_recorded():
    policy = Policy(env={"set": {"TOKEN": "hunter2"}}, agent={"base_url": "https://example.test/hunter2/v1"})
    assert b"hunter2" not in Run(policy=policy).end().path.read_bytes()
    assert list(objects("logs")[0]["policy"]["env"]["set"]) == ["TOKEN"]

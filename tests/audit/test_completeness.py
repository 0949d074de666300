import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.env import ok
from support.records import SAMPLE, Run, cli, objects, run_of

from sandbox.audit import sequence
from sandbox.audit.signer import Signer
from sandbox.audit.writer import AuditLog


def gaps(*arguments):
    rows = objects("verify", "--complete", *arguments)
    return [(row["status"], row["first"], row["last"]) for row in rows if "first" in row]


def remove(env, run):
    for path in env.state.glob(f"*/{run.id}.*"):
        path.unlink()


@pytest.mark.parametrize("which", [0, 1, 2])
def test_a_missing_run_is_found_here_and_in_a_copy_even_if_it_is_the_latest(env, which):
    made = [Run().end() for _ in range(3)]
    ok(cli("verify", "--complete"))
    remove(env, made[which])
    shutil.copytree(env.state / "runs", "copy")
    assert gaps() == gaps("copy") == [("missing", which + 1, which + 1)]
    assert [cli("verify", *flags).returncode for flags in ([], ["--complete"])] == [0, 1]


def test_pruned_runs_are_told_from_missing_ones(env):
    Run().end(), Run().end()
    kept, lost = Run(), Run()
    ok(cli("prune", "--older-than", "0s"))
    kept.end(), lost.end()
    assert gaps() == [("pruned", 1, 2)] and cli("verify", "--complete").returncode == 0
    remove(env, lost), Run().end()
    # Without the ledger, a later run's signed start says what was pruned.
    shutil.copytree(env.state / "runs", "copy", ignore=shutil.ignore_patterns(".*"))
    assert gaps() == gaps("copy") == [("pruned", 1, 2), ("missing", 4, 4)]


def test_pruning_does_not_excuse_a_run_that_a_collector_never_got(env):
    first, _ = Run().end().path.read_bytes(), Run().end()
    ok(cli("prune", "--older-than", "0s"))
    (env.work / "stream.jsonl").write_bytes(first + Run().end().path.read_bytes())
    assert gaps("stream.jsonl") == [("missing", 2, 2)] and gaps() == [("pruned", 1, 2)]


def test_only_a_signature_can_excuse_a_gap(env):
    first, second = Run().end(), Run()
    remove(env, first)
    start = json.loads(second.lines()[0])
    start["sequence"]["pruned"] = [[1, 1]]
    second.path.write_text(json.dumps(start, separators=(",", ":")) + "\n")
    assert gaps() == [("missing", 1, 1)]
    ledger = sequence.ledger_path(Signer().public)
    ledger.write_bytes(ledger.read_bytes().replace(b'"pruned":[]', b'"pruned":[[1,1]]'))
    assert (
        gaps() == [("missing", 1, 1)] and "does not match its signature" in cli("verify", "--complete").stdout
    )


@pytest.mark.parametrize(("time", "expected"), [(None, []), ("2001", [2]), ("2999", [2])])
def test_an_unsigned_log_fills_a_gap_only_if_its_time_fits_and_then_raises_an_alert(env, time, expected):
    _, first, _ = Run().end(), Run().end(), Run().end()
    shutil.copytree(env.state / "runs", "copy")
    start = json.loads(first.lines()[0])
    start["time"] = (time or start["time"][:4]) + start["time"][4:]
    (env.work / "copy" / first.path.name).write_text(json.dumps(start, separators=(",", ":")) + "\n")
    assert [number for _, number, _ in gaps("copy")] == expected
    assert cli("logs", "copy", "--alerts", "--since", "1d").returncode == 1


def test_two_seals_of_one_run_are_a_duplicate_but_two_copies_are_not(env):
    run = Run()
    start = run.path.read_bytes()
    shutil.copytree(run.refuse("evil.test").end().path.parent, "copy/a"), shutil.copytree("copy/a", "copy/b")
    assert gaps("copy") == []
    (forged := env.work / "copy/b" / run.path.name).write_bytes(start)
    AuditLog(forged).end(Signer().sign, key=run.run_log._signer.public)
    assert gaps("copy") == [("duplicate", 1, 1)] and "two records" in cli("logs", "copy", "--alerts").stdout


def test_a_listed_machine_with_no_run_at_all_does_not_pass(env, fleet):
    shutil.rmtree("fleet/bob@two")
    result = cli("verify", "fleet", "--complete", "--key", "keys.txt")
    assert result.returncode == 2 and "absent: bob@two" in result.stdout
    assert "bob@two" in cli("logs", "fleet", "--alerts", "--key", "keys.txt").stdout


def test_the_ledger_among_the_logs_stays_current_after_the_state_folder_is_copied(env, monkeypatch):
    Run().end()
    monkeypatch.setenv(
        "XDG_STATE_HOME", str(shutil.copytree(env.state, env.root / "new/sandbox", True).parent)
    )
    Run().end().path.unlink()
    assert gaps(shutil.copytree(env.root / "new/sandbox/runs", "copy")) == [("missing", 2, 2)]


def test_another_key_cannot_fill_a_gap(env, fleet, monkeypatch):
    fleet[0].path.unlink()
    position = {"key": fleet[0].key, "number": 1}
    run_of(monkeypatch, "bob@two").run_log.end(sequence=position)
    assert ("missing", 1, 1) in gaps("fleet", "--key", "keys.txt")


def test_a_restored_state_folder_shows_as_a_duplicate_number(env):
    Run().end()
    ledger = sequence.ledger_path(Signer().public)
    before = ledger.read_bytes()
    Run().end()
    ledger.write_bytes(before)
    Run().end()
    assert gaps() == [("duplicate", 2, 2)] and cli("verify", "--complete").returncode == 1


def test_numbers_go_on_after_concurrent_runs_a_damaged_ledger_and_the_removal_of_all_logs(env):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: Run().end(), range(24)))
    sequence.ledger_path(Signer().public).write_bytes(b"")
    Run().end()
    assert gaps() == []
    shutil.rmtree(env.state / "runs"), shutil.rmtree(env.state / "marks"), Run().end()
    assert gaps() == [("missing", 1, 25)]


@pytest.mark.parametrize("is_written", [True, False])
@pytest.mark.parametrize("earlier", [0, 1])
def test_a_launcher_that_dies_as_its_run_is_numbered_leaves_no_gap_and_no_duplicate(
    env, monkeypatch, is_written, earlier
):
    def die(log, *arguments, **fields):
        if is_written:
            write(log, *arguments, **fields)
        raise KeyboardInterrupt

    write = AuditLog.write
    for _ in range(earlier):
        Run().end()
    with monkeypatch.context() as patch:
        patch.setattr(AuditLog, "write", die)
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                Run()
    last = json.loads(Run().end().path.read_text().partition("\n")[0])
    assert last["sequence"]["number"] == earlier + 2 * is_written + 1
    assert gaps() == []


@pytest.mark.parametrize("second_line", [b"0123456789ab", b"a" * 999, b"../x", b"\xff\0"])
def test_a_ledger_that_names_an_unfinished_run_with_no_log_is_still_used(env, second_line):
    Run().end()
    with sequence.ledger_path(Signer().public).open("ab") as ledger:
        ledger.write(second_line)
    ok(cli("verify", "--complete"))
    Run().end()
    assert gaps() == []


def test_with_since_a_collector_need_not_have_the_oldest_runs(env):
    made = [Run().end() for _ in range(4)]
    (env.work / "stream.jsonl").write_bytes(made[1].path.read_bytes() + made[3].path.read_bytes())
    assert gaps("stream.jsonl") == [("missing", 1, 1), ("missing", 3, 3)]
    assert gaps("stream.jsonl", "--since", "1h") == [("missing", 3, 3)]


def test_released_records_have_no_number_and_are_named_as_unchecked():
    result = cli("verify", "--complete", SAMPLE, "--key", SAMPLE.with_suffix(".pem"))
    assert result.returncode == 0 and "no sequence covers 1 record" in result.stderr


def test_a_ledger_of_the_first_format_is_read(env):
    (env.work / "copy").mkdir()
    shutil.copy(SAMPLE, "copy"), shutil.copy(SAMPLE.with_name("sequence-v1.json"), "copy/.sequence-sample")
    assert gaps("copy") == [("pruned", 1, 2), ("missing", 3, 3)]

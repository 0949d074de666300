import csv
import io
import os

import pytest
from support.env import ok
from support.records import Run, cli, objects

from sandbox.audit import query


def test_json_is_the_record_itself_for_one_run_or_all(two_runs):
    first, second = (run.path.read_text() for run in two_runs)
    assert ok(cli("logs", "last", "--format", "json")) == second
    assert ok(cli("logs", two_runs[0].id[:8].upper(), "--format", "JSON")) == first
    assert ok(cli("logs", "--format", "json")) == first + second


@pytest.mark.parametrize(
    ("flags", "hosts"),
    [
        ("--host A.Example.Test.", "aaa"),
        ("--host example.test", ""),
        ("--host *.example.test", "abaab"),
        ("--host other.test:8443 --host b.example.test", "bob"),
        ("--host other.test:443", ""),
        ("--host https://b.example.test/x", "bb"),
        ("--verdict deny", "bb"),
        ("--verdict Blocked --host a.example.test", ""),
        ("--method post,put", "a"),
        ("--type network --since 1h --until now", "abaoab"),
        ("--until yesterday", ""),
    ],
)
def test_filters_select_events(two_runs, flags, hosts):
    assert "".join(event["host"][0] for event in objects("logs", *flags.split())) == hosts


def test_an_outcome_matches_if_its_request_does(two_runs):
    assert [event["sent"] for event in objects("logs", "--host", "other.test", "--type", "outcome")] == [5]


def test_the_table_shows_a_request_with_its_outcome(two_runs):
    (line,) = cli("logs", "--method", "POST").stdout.splitlines()
    assert line.endswith("POST a.example.test:443/, status 200, sent 38.1 MiB, received 3 B, 250 ms, call c1")


def test_bytes_are_not_lost_when_an_outcome_comes_long_after_its_request(monkeypatch):
    monkeypatch.setattr(query, "_MAX_BUFFERED_EVENTS", 2)
    run = Run()
    slow = run.ask("slow.test")
    for _ in range(5):
        run.fetch("quick.test", 1)
    run.answer(slow, 1000)
    rows = list(csv.DictReader(io.StringIO(cli("logs", "--format", "csv").stdout)))
    assert [(row["type"], row["sent"]) for row in rows if row["host"] == "slow.test"] == [
        ("network", ""),
        ("outcome", "1000"),
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("last", "nothing has run"),
        ("abc123", "no run 'abc123'"),
        ("./missing", "No such file"),
        ("./pipe", "not a regular file"),
        (". --format csv", "no records"),
        ("--format xml", "table, json, csv, ocsf"),
        ("--verdict maybe", "allow, deny"),
        ("--type nets", "network"),
        ("--host ,", "empty"),
        ("--since soon", "not a time"),
        ("--since 1h --until 2h", "later than"),
        ("--summary --follow", "drop --follow"),
    ],
)
def test_bad_input_gets_a_message_and_no_output(words, message):
    os.mkfifo("pipe")
    result = cli("logs", *words.split())
    assert (result.returncode, result.stdout) == (125, "")
    assert message in result.stderr

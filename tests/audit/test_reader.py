import json
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.env import ok, put
from support.records import SAMPLE, Run, cli

from sandbox.audit import query, reader, tables
from sandbox.util.errors import SandboxError


def test_a_copy_that_an_editor_saved_reads_the_same(env, two_runs):
    content = two_runs[0].path.read_bytes()
    (env.work / "saved.jsonl").write_bytes(b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n\r\n").rstrip())
    assert ok(cli("logs", "saved.jsonl", "--format", "json")) == content.decode()


def test_a_damaged_line_is_never_skipped_silently(two_runs):
    lines = two_runs[0].lines()
    two_runs[0].path.write_bytes(b"".join([lines[0], b"{nonsense\n", *lines[2:]]))
    result = cli("logs", two_runs[0].id)
    assert (result.returncode, len(result.stdout.splitlines())) == (1, 3)
    assert "1 damaged line" in result.stderr


@pytest.mark.parametrize("command", ["verify", "logs", "runs"])
def test_a_newer_format_is_refused_by_name(command):
    run = Run().end()
    run.path.write_bytes(run.path.read_bytes().replace(b'{"v":1,', b'{"v":2,'))
    result = cli(command)
    assert result.returncode == 125
    assert "format 2" in result.stderr


@pytest.mark.timeout(20)
def test_a_fifo_is_refused_without_waiting_for_a_writer(env):
    assert reader.first_line(put(env.work / "file", "a line")) == b"a line"
    os.mkfifo("fifo")
    with pytest.raises(SandboxError, match="not a regular file"):
        reader.first_line(Path("fifo"))


def test_a_line_over_the_limit_is_not_buffered(env, monkeypatch):
    monkeypatch.setattr(reader, "MAX_LINE_BYTES", 100)
    assert list(reader.Reader(put(env.work / "log", "a\n" + "x" * 100)).lines()) == [b"a"]
    with pytest.raises(SandboxError, match="over the limit"):
        list(reader.Reader(put(env.work / "log", "a\n" + "x" * 101)).lines())


def test_a_line_that_is_not_an_event_is_damaged():
    event = {"v": 1, "time": "t", "run": "r", "type": "x"}
    assert reader.parse(json.dumps(event).encode()) == event
    for name in event:
        assert reader.parse(json.dumps(event | {name: []}).encode()) is None
    for line in (b"", b"[]", b"{}", b"\xff", b"[" * 1_000_000):
        assert reader.parse(line) is None


def test_untrusted_fields_are_coerced_to_their_type_and_range():
    assert list(map(reader.as_int, [5, -1, 1 << 63, True, "5", 1.5])) == [5, 0, 0, 0, 0, 0]
    assert list(map(reader.seconds, [1.5, -1, 10**400, float("nan"), "1"])) == [1.5, 0, 0, 0, 0]
    assert list(map(reader.as_strings, [["a", 1, None], "a", 1])) == [["a", "1", ""], [], []]


NAMES = (*tables.COLUMNS[4:], "id", "changed", "argv", "command", "exit_code", "key", "prev", "seq", "turn")
VALUES = st.sampled_from(
    [None, True, -1, 1, 10**400, 1e308, float("nan"), "", "allow", "dns", [[]], {"a": 1}]
)
EVENTS = st.tuples(st.sampled_from(query.TYPES), st.dictionaries(st.sampled_from(NAMES), VALUES, min_size=12))


@pytest.mark.slow
@settings(max_examples=8, suppress_health_check=list(HealthCheck))
@given(
    st.lists(EVENTS, min_size=8, max_size=12),
    st.sampled_from(["", "9999-12-31T23:59:59-23:00", "0001-01-01"]),
)
def test_no_value_in_a_copied_record_causes_a_crash(env, events, time):
    lines = [json.dumps({"v": 1, "time": time, "run": "x", "type": type} | fields) for type, fields in events]
    (env.work / "odd.jsonl").write_text("\n".join(lines) + "\n")
    formats = [f"logs --format {format}" for format in ("table", "csv", "ocsf", "json --host a:1")]
    for words in (*formats, "logs --by call", "logs --alerts", "learn", "runs", "verify", "report -o -"):
        assert cli(*words.split(), "odd.jsonl").returncode in (0, 1, 2)


def test_no_damage_to_a_record_crashes_a_reader(env):
    events = [json.loads(line) for line in SAMPLE.read_text().splitlines()]
    values = (
        st.none()
        | st.booleans()
        | st.integers()
        | st.floats()
        | st.text(max_size=3)
        | st.just([{}])
        | st.just({})
    )
    commands = [
        ("logs",),
        ("logs", "--summary"),
        ("logs", "--format=ocsf"),
        ("logs", "--format=csv"),
        ("verify",),
        ("report", "-o-"),
    ]

    @settings(max_examples=12)
    @given(
        st.lists(
            st.tuples(st.sampled_from(sorted({key for event in events for key in event} - {"v"})), values),
            max_size=3,
        )
    )
    def check(edits):
        (path := env.root / "r.jsonl").write_text(
            "".join(json.dumps(event | dict(edits)) + "\n" for event in events)
        )
        for command in commands:
            result = cli(*command, path)
            assert result.returncode in (0, 1, 2) or "is not a record" in result.stderr, result.stderr

    check()

import csv
import io
import json
import os
import shutil
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.env import COMMAND, ok
from support.records import SAMPLE, Run, cli, hostile_run, objects, open_run

from sandbox.audit import query, tables


@pytest.fixture
def two_runs():
    first = Run("make").fetch("a.example.test", 1, 2).refuse("b.example.test").end()
    second = Run("agent")
    second.write("tool", call="c1", turn=1, tool="Bash", summary="upload", agent=None)
    slow = second.ask("a.example.test", method="POST", call="c1")
    second.fetch("other.test", 5, 6, port=8443)
    second.answer(slow, 40_000_000, 3)
    second.ask("a.example.test", protocol="dns", method=None)
    second.refuse("b.example.test", count=999)
    return first, second.end(3)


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
def test_filters_choose_events(two_runs, flags, hosts):
    assert "".join(event["host"][0] for event in objects("logs", *flags.split())) == hosts


def test_an_outcome_is_chosen_by_its_request(two_runs):
    assert [event["sent"] for event in objects("logs", "--host", "other.test", "--type", "outcome")] == [5]


def test_a_summary_adds_up_bytes_and_counted_floods_but_not_lookups(two_runs):
    rows = objects("logs", "--summary")
    assert [list(row.values())[:5] for row in rows] == [
        ["a.example.test", 2, 0, 40_000_001, 5],
        ["other.test", 1, 0, 5, 6],
        ["b.example.test", 1000, 1000, 0, 0],
    ]
    assert rows[0]["first_seen"] == objects("logs", "--type", "network")[0]["time"]
    assert cli("logs", "--summary", "--verdict", "deny").stdout.split("\n")[1].split()[:2] == [
        "b.example.test",
        "1,000",
    ]


def test_one_command_says_which_tool_call_sent_the_most(two_runs):
    top = objects("logs", "--by", "call")[0]
    assert (top["run"], top["call"], top["sent"], top["what"]) == (
        two_runs[1].id,
        "c1",
        40_000_000,
        "Bash upload",
    )


def test_the_table_shows_a_request_with_its_outcome(two_runs):
    (line,) = cli("logs", "--method", "POST").stdout.splitlines()
    assert line.endswith("POST a.example.test:443/, status 200, sent 38.1 MiB, received 3 B, 250 ms, call c1")


def test_bytes_are_not_lost_when_an_outcome_comes_long_after_its_request(monkeypatch):
    monkeypatch.setattr(query, "_WINDOW", 2)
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


def test_a_folder_of_copies_is_read_with_each_run_once(env, two_runs):
    expected = objects("logs", "--summary")
    for machine in ("one", "two/deeper"):
        shutil.copytree(env.state / "runs", f"copies/{machine}")
    (env.work / "copies/notes.jsonl").write_text('{"other": 1}\n')
    shutil.rmtree(env.state)
    assert objects("logs", "copies", "--summary") == expected
    assert "passed over copies/notes.jsonl" in cli("logs", "copies").stderr
    assert [row["status"] for row in objects("runs", "copies")] == ["exit 0", "exit 3"]


def test_a_file_in_the_workspace_cannot_pose_as_a_run(env, two_runs):
    shutil.copy(two_runs[0].path, "last")
    assert objects("logs", "last")[0]["run"] == two_runs[1].id


def test_a_copy_that_an_editor_saved_reads_the_same(env, two_runs):
    content = two_runs[0].path.read_bytes()
    (env.work / "saved.jsonl").write_bytes(b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n\r\n").rstrip())
    assert ok(cli("logs", "saved.jsonl", "--format", "json")) == content.decode()


def test_a_damaged_line_is_never_passed_over_in_silence(two_runs):
    lines = two_runs[0].lines()
    two_runs[0].path.write_bytes(b"".join([lines[0], b"{nonsense\n", *lines[2:]]))
    result = cli("logs", two_runs[0].id)
    assert (result.returncode, len(result.stdout.splitlines())) == (1, 3)
    assert "1 damaged line" in result.stderr


@pytest.mark.parametrize(
    ("words", "said"),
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
def test_bad_input_gets_a_message_and_no_output(words, said):
    os.mkfifo("pipe")
    result = cli("logs", *words.split())
    assert (result.returncode, result.stdout) == (125, "")
    assert said in result.stderr


@pytest.mark.parametrize("words", ["logs", "logs --summary", "logs --by call", "logs --format json", "runs"])
def test_hostile_text_cannot_reach_a_terminal(words):
    hostile_run()
    output = ok(cli(*words.split()))
    assert "onerror" in output
    assert output.replace("\n", "").isprintable()


@pytest.mark.parametrize("words", ["logs", "logs --summary", "logs --by call", "runs"])
@pytest.mark.parametrize("delimiter", ",;")
def test_no_cell_is_a_formula_in_a_spreadsheet(words, delimiter):
    hostile_run()
    output = ok(cli(*words.split(), "--format", "csv"))
    cells = [cell for row in csv.reader(io.StringIO(output), delimiter=delimiter) for cell in row]
    assert any("1+1" in cell for cell in cells)
    assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@")) or not cell.isprintable()]


def test_only_formulas_are_changed():
    given = ["a=b", "/x", 5, " =a", "+a", "-a", "@a", "\t=a"]
    assert list(map(tables.cell, given)) == ["a=b", "/x", "5", "' =a", "'+a", "'-a", "'@a", "\\t=a"]


NAMES = (*tables.COLUMNS[4:], "id", "changed", "argv", "command", "exit_code", "key", "prev", "seq", "turn")
VALUES = st.sampled_from(
    [None, True, -1, 1, 10**400, 1e308, float("nan"), "", "allow", "dns", [[]], {"a": 1}]
)
EVENTS = st.tuples(st.sampled_from(query.TYPES), st.dictionaries(st.sampled_from(NAMES), VALUES, min_size=12))


@settings(max_examples=30, suppress_health_check=list(HealthCheck))
@given(
    st.lists(EVENTS, min_size=8, max_size=12),
    st.sampled_from(["", "9999-12-31T23:59:59-23:00", "0001-01-01"]),
)
def test_no_value_in_a_copied_record_causes_a_crash(env, events, time):
    lines = [json.dumps({"v": 1, "time": time, "run": "x", "type": type} | fields) for type, fields in events]
    (env.work / "odd.jsonl").write_text("\n".join(lines) + "\n")
    formats = [f"logs --format {format}" for format in ("table", "csv", "ocsf", "json --host a:1")]
    for words in (*formats, "logs --by call", "logs --summary", "runs", "verify", "report -o -"):
        assert cli(*words.split(), "odd.jsonl").returncode in (0, 1, 2)


def follower(env, *args):
    argv = [COMMAND, "logs", *args, "--follow", "--format", "json"]
    process = env.cleanup.enter_context(subprocess.Popen(argv, env=env.environ, stdout=subprocess.PIPE))
    env.cleanup.callback(process.kill)
    return process, (json.loads(line)["type"] for line in process.stdout)


@pytest.mark.parametrize("killed", [False, True])
def test_following_a_run_ends_with_it(env, killed):
    launcher, run = open_run(env, events=1)
    process, types = follower(env, run)
    assert [next(types), next(types)] == ["start", "network"]
    launcher.kill() if killed else launcher.stdin.close()
    assert list(types) == ([] if killed else ["end"])
    assert process.wait() == 0


def test_following_everything_takes_up_new_runs(env):
    Run().refuse("a.test").end()
    _, types = follower(env, "--type", "network,guard")
    assert next(types) == "network"
    Run().write("guard", path="a", action="new")
    assert next(types) == "guard"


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
    readers = [
        ("logs",),
        ("logs", "--summary"),
        ("logs", "--format=ocsf"),
        ("logs", "--format=csv"),
        ("verify",),
        ("report", "-o-"),
    ]

    @settings(max_examples=40)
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
        assert all(cli(*reader, path).returncode in (0, 1, 2, 125) for reader in readers)

    check()

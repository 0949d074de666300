import csv
import io
import json

import pytest
from support.env import ok, put
from support.records import Run, cli, hostile_run

from sandbox.audit import tables


@pytest.mark.parametrize("words", ["logs", "logs --summary", "logs --by call", "logs --format json", "runs"])
def test_no_escape_sequence_in_a_log_reaches_the_terminal(words):
    hostile_run()
    Run("\x1b[2J").end()  # `runs` truncates the hostile command before its first control character.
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
    assert list(map(tables.csv_field, ["a=b", "/x", 5, -5, "\t=a"])) == ["a=b", "/x", "5", "-5", "\\t=a"]
    for formula in ("=a", "+a", "-a", "@a", " =a", '"=a', "\uff1da", "\uff0ba", "\uff0da", "\uff20a"):
        assert tables.csv_field(formula) == "'" + formula
        assert tables.csv_field("x;" + formula) == "x;'" + formula


@pytest.mark.parametrize("words", ["logs", "logs --summary", "runs"])
def test_json_output_escapes_a_copied_logs_raw_control_characters(env, words):
    name = "a\x9b\u202eb"
    event = {"v": 1, "time": "t", "run": "r", "type": "network", "host": name, "user": name}
    put(env.work / "copy.jsonl", json.dumps(event, ensure_ascii=False) + "\n")
    output = ok(cli(*words.split(), "copy.jsonl", "--format", "json"))
    assert output.isascii() and name in json.loads(output).values()

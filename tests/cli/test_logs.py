import json

import pytest
from support.env import ok
from support.records import Run, cli


@pytest.mark.parametrize("raw", ['"a": "\x9b2J"', '"a": "\x7f"', '"a":\r1'], ids=["C1", "DEL", "CR"])
def test_json_output_escapes_raw_control_characters_in_a_copied_log(env, raw):
    line = Run().end().lines()[0].decode().replace("{", f"{{{raw},", 1)
    (copy := env.work / "copy.jsonl").write_bytes(line.encode())
    output = ok(cli("logs", copy, "--format", "json"))
    assert json.loads(output) == json.loads(line) and output.removesuffix("\n").isprintable()

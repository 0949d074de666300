"""Removing the guards takes long, so scripts/test-slow does it. This checks that their lists are up to date."""

import json
import subprocess
from pathlib import Path

import pytest
from guard_removal.run import GUARDS, ROOT, node_id
from ruff import find_ruff_bin


@pytest.mark.parametrize("name", sorted({guard["list"] for guard in GUARDS}))
def test_each_listed_guard_and_its_test_still_exist(name):
    guards = [guard for guard in GUARDS if guard["list"] == name]
    assert [g["name"] for g in guards if (ROOT / g["file"]).read_text().count(g["old"]) != 1] == []
    assert all(node_id(guard["test"]) for guard in guards)


def test_no_edit_leaves_a_syntax_error_or_an_undefined_name_which_would_fail_any_test(tmp_path):
    for number, guard in enumerate(GUARDS):
        if (path := ROOT / guard["file"]).suffix == ".py":
            (tmp_path / f"{number}.py").write_text(path.read_text().replace(guard["old"], guard["new"]))
    flags = ["--no-cache", "--config", ROOT / "pyproject.toml", "--select=F821", "--output-format=json"]
    findings = json.loads(
        subprocess.run([find_ruff_bin(), "check", *flags, tmp_path], capture_output=True).stdout
    )
    assert [(GUARDS[int(Path(each["filename"]).stem)]["name"], each["message"]) for each in findings] == []

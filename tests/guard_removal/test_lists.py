"""Removing the guards takes long, so scripts/test-slow does it. This checks that their lists are up to date."""

import pytest
from guard_removal.run import GUARDS, ROOT, node_id


@pytest.mark.parametrize("name", sorted({guard["list"] for guard in GUARDS}))
def test_each_listed_guard_and_its_test_still_exist(name):
    guards = [guard for guard in GUARDS if guard["list"] == name]
    assert [g["name"] for g in guards if (ROOT / g["file"]).read_text().count(g["old"]) != 1] == []
    assert all(node_id(guard["test"]) for guard in guards)

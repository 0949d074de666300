import tomllib
from pathlib import Path

import pytest

from sandbox.policy import editing

LAYOUTS = {
    "empty": "",
    "only a comment": "# kept",
    "no last line feed": "version = 1 # kept",
    "another table": "[limits] # kept\npids = 5\n",
    "an empty table": "[network]\n# kept\n\n[limits]\npids = 5\n",
    "one line": "[network]\nallow = ['a.test'] # kept\n",
    "many lines": "[network]\nallow = [\n  'a.test', # kept\n  'z.test' # kept too\n]\n",
    "an inline table": "network = { allow = ['a.test'] } # kept\n",
    "an inline table without it": "network = {deny = ['d.test']} # kept\nversion = 1\n",
    "dotted": "network.allow = ['a.test'] # kept\nversion = 1\n[limits]\npids = 5\n",
    "dotted without it": "network.deny = ['d.test'] # kept\nversion = 1\n[limits]\npids = 5\n",
    "dotted apart": "network.deny = ['d.test'] # kept\nversion = 1\nnetwork.allow = []\nlimits.pids = 5\n",
    "dotted apart without it": "network.deny = []\nversion = 1\nnetwork.debug = true\nlimits.pids = 5\n",
    "only a subtable": "[network.resolve] # kept\n'a.test' = '192.0.2.1'\n",
    "out of order": "[network.resolve]\n'a.test' = '192.0.2.1'\n[limits]\n[network] # kept\ndeny = []\n",
    "quoted": "['network'] # kept\n\"allow\" = []\n",
}


@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n")], ids=["unix", "windows"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_edit_only_adds(layout, start, end):
    text = LAYOUTS[layout].replace("\n", end)
    lists = {"allow": ["a.test", "b.test", "b.test"], "tunnel": ["b.test"]}
    content = editing.extended(Path("c.toml"), (start + text).encode(), "network", lists)
    assert editing.extended(Path("c.toml"), content, "network", lists) == content
    edited, expected = content.decode(), tomllib.loads(text)
    network = expected.setdefault("network", {})
    network |= {
        "allow": list(dict.fromkeys([*network.get("allow", ()), *lists["allow"]])),
        "tunnel": ["b.test"],
    }
    assert edited.startswith(start) and tomllib.loads(edited.removeprefix(start)) == expected
    rest = iter(edited)
    assert all(character in rest for character in text), edited
    assert edited.count("\n") == edited.count(end) or end not in text

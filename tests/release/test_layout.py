"""Rules about the tree that the import contracts cannot express."""

import ast
from collections import Counter

from support.records import ROOT

# Folders of tests that mirror no package.
OTHER_TEST_FOLDERS = {"conformance", "release", "guard_removal", "workflows", "fuzz"}
# Tests of a whole package through real programs or the command line.
WHOLE_PACKAGE_TESTS = {
    "egress/test_clients.py",
    "review/test_diff.py",
    *(f"proxy/test_{name}.py" for name in ("differential", "floods", "retries")),
}


def test_no_class_name_is_defined_twice():
    names = Counter(
        node.name
        for folder in ("sandbox", "proxy", "agent")
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef)
    )
    assert names and [name for name, count in names.items() if count > 1] == []


def test_each_test_file_mirrors_a_module():
    tests = [path.relative_to(ROOT / "tests") for path in (ROOT / "tests").rglob("test_*.py")]
    strays = set()
    for test in (test for test in tests if test.parts[0] not in OTHER_TEST_FOLDERS):
        top = ROOT if test.parts[0] in ("proxy", "agent") else ROOT / "sandbox"
        if not (top / test.with_name(test.name.removeprefix("test_"))).exists():
            strays.add(str(test))
    assert strays == WHOLE_PACKAGE_TESTS

import pytest
from support.records import Run


@pytest.fixture(autouse=True)
def in_a_scratch_home(env):
    return env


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

import pytest
from support.scripted import call


@pytest.mark.parametrize(
    ("flag", "limit", "status"), [("--max-turns", 2, 3), ("--max-tokens", 100, 3), ("--timeout", 1, 124)]
)
def test_each_budget_ends_the_run_with_its_status(agent, flag, limit, status):
    # A background job's wait has no timeout of the sandbox's own, so only the budget can end it.
    slow = [
        call("Bash", command="sleep 300", run_in_background=True),
        call("BashOutput", id="job1", wait=10),
    ]
    steps = slow if status == 124 else [call("Glob", pattern=str(number)) for number in range(3)]
    assert f"({flag})" in agent(*steps, flags=[flag, limit], status=status).stderr

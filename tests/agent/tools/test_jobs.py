import time

from sandbox_first_agent.tools import jobs
from support.scripted import call


def test_a_filter_keeps_matching_lines_and_a_bad_one_costs_no_output(tools):
    tools("Bash", command="echo a1; echo b; echo a2 >&2", run_in_background=True)
    assert "bad filter" in tools("BashOutput", bash_id="job1", filter="(").text
    output = tools("BashOutput", bash_id="job1", filter=r"a\d", block=True)
    assert output.text == "exit code 0\nstdout:\na1\nstderr:\na2" and not output.waited
    assert (output.response["status"], output.response["exitCode"]) == ("completed", 0)


def test_only_a_timeout_in_milliseconds_ends_a_job(tools):
    assert "does not apply" in tools("Bash", command="sleep 300", timeout=0.1, run_in_background=True).text
    started = tools("Bash", command="sleep 300", timeout=1000, run_in_background=True)
    assert (
        "timed out" in tools("BashOutput", task_id=started.response["backgroundTaskId"], timeout=60000).text
    )
    assert tools("BashOutput", id="job1").response["status"] == "running"
    assert tools("KillShell", shell_id="job1").response["command"] == "sleep 300"


def test_polling_is_not_taken_for_a_stuck_model_but_is_slowed_down(agent, monkeypatch):
    waits, backoff = [], jobs._Job.backoff
    monkeypatch.setattr(jobs._Job, "backoff", lambda job: waits.append(backoff(job)) or 0)
    model = agent(
        call("Bash", command="sleep 300", run_in_background=True), *[call("BashOutput", id="job1")] * 7
    )
    assert model.outputs[1:] == ["still running\n"] * 7 and len(waits) == 7


def test_polls_that_do_not_wait_come_ever_further_apart():
    job = jobs._Job(None, "")
    assert job.backoff() <= 0
    job.polled_at = time.monotonic()
    waits = [job.backoff() for _ in range(199)]
    assert sum(waits) > 30 * 60 and max(waits) <= 15

import pytest
from sandbox_first_agent.core.events import ToolOutputDelta
from sandbox_first_agent.tools.shell import Bash
from support.env import SECRET
from support.scripted import call


def test_bash_gives_status_streams_timeouts_and_capped_output(agent):
    commands = ["echo out; echo err >&2; exit 3", "seq 1000000", "curl -s http://a.test > /dev/null"]
    failed, long, blocked, late = agent(
        [*(call("Bash", command=c) for c in commands), call("Bash", command="sleep 9", timeout=0.2)]
    ).outputs
    assert (
        failed == "exit code 3\nstdout:\nout\nstderr:\nerr"
        and "timed out" in late
        and "--allow a.test" in blocked
    )
    assert "\n1\n2\n" in long and long.endswith("1000000") and "cut" in long and len(long) < 31000


def test_background_jobs_are_read_and_stopped(agent):
    start = call("Bash", command="echo up; touch /tmp/up; sleep 300", run_in_background=True)
    wait = call("Bash", command="until test -e /tmp/up; do sleep 0.01; done")
    outputs = agent(
        [
            start,
            wait,
            call("BashOutput", id="job1"),
            call("KillShell", id="job1"),
            call("BashOutput", id="job1"),
        ]
    ).outputs
    assert outputs[2] == "still running\nstdout:\nup" and "stopped" in outputs[3] and "no job" in outputs[4]


def test_the_number_of_background_jobs_is_limited(agent, monkeypatch):
    monkeypatch.setattr("sandbox_first_agent.tools.jobs._MAX_JOBS", 1)
    start = call("Bash", command="sleep 300", run_in_background=True)
    _, refused, _, started = agent([start, start, call("KillShell", id="job1"), start]).outputs
    assert "stop one" in refused and started.startswith("started")


@pytest.mark.parametrize(
    ("timeout", "for_model", "for_client"),
    [
        (0.5, 0.5, 0.5),
        (600, 600, 600),
        (1000, 1, 1000),
        (1800, 1800, 1800),
        (3000, 3, 3000),
        (120000, 120, 120),
    ],
)
def test_a_timeout_is_in_milliseconds_unless_it_is_a_released_callers_seconds(timeout, for_model, for_client):
    models = (Bash(None, for_client=flag).arguments_model for flag in (False, True))
    assert [model(command="true", timeout=timeout).seconds for model in models] == [for_model, for_client]


def test_the_sandbox_cannot_be_disabled_and_the_model_is_told(tools):
    output = tools("Bash", command="cat ~/.ssh/*; echo out", description="d", dangerouslyDisableSandbox=True)
    assert "never honoured" in output.text and SECRET not in output.text
    assert output.response["stdout"].startswith("out\ncat: ") and output.response["interrupted"] is False
    assert tools("Bash", command="true", dangerouslyDisableSandbox=False).text == "exit code 0"


def test_output_is_shown_while_the_command_runs_and_without_keys(env, tools):
    shown = []

    def show(event):
        if isinstance(event, ToolOutputDelta):
            shown.append(event.text)
            (env.work / "seen").touch()

    tools.show = show
    command = r"printf 'a\303'; until test -e seen; do sleep 0.01; done; printf '\251 sk-fake-%s' 0123456789"
    assert tools("Bash", command=command, timeout=20).text.startswith("exit code 0\nstdout:\naé ")
    assert shown[0] == "a" and "".join(shown) == "aé [secret]"


def test_only_a_command_that_waits_on_purpose_counts_as_a_poll(tools):
    assert tools("Bash", command="sleep 0.5; cat log").waited
    assert not tools("Bash", command="timeout 0.5 yes > /dev/null").waited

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
    monkeypatch.setattr("sandbox_first_agent.tools.shell._MAX_JOBS", 1)
    start = call("Bash", command="sleep 300", run_in_background=True)
    _, refused, _, started = agent([start, start, call("KillShell", id="job1"), start]).outputs
    assert "stop one" in refused and started.startswith("started")

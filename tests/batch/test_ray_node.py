"""Batches on a real cluster of containers, whose nodes fail."""

import json
import subprocess
from collections import Counter
from contextlib import ExitStack

import pytest
from support.env import SECRET, ok
from support.ray_cluster import Cluster, docker, eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]  # The first builds the image.
FOR_EVER = "sleep 98765"
LOST_LOGS = "cat ~/.local/state/sandbox/lost/*.jsonl"


@pytest.fixture
def cluster():
    with ExitStack() as cleanup:
        yield Cluster(cleanup)


def task(cluster, name, first="true", then="true"):
    """It asks the origin which attempt this is, and writes that to a file. Only the first attempt runs `first`."""
    script = f"""n=$(curl -fsS -H "Authorization: $TOKEN" {cluster.origin}/{name})
        echo attempt $n | tee {name}.txt; if [ $n = 1 ]; then {first}; fi; {then}"""
    return {"id": name, "command": ["sh", "-ec", script]}


def batch_of(cluster, *tasks, flags=""):
    ok(cluster.sh("cat > ~/tasks.jsonl", input="".join(json.dumps(each) + "\n" for each in tasks)))
    network = f"--allow {cluster.origin} --secret TOKEN@{cluster.origin}"
    return f"sandbox batch ~/tasks.jsonl --ray {cluster.address} {network} {flags}"


def finish(process):
    stdout, stderr = process.communicate(timeout=240)
    return subprocess.CompletedProcess([], process.returncode, stdout, stderr)


def results(done, status=0):
    print(done.stderr)
    assert done.returncode == status, done.stdout
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert len({line["id"] for line in lines}) == len(lines)
    return {line["id"]: line for line in lines}


def records(cluster):
    """The events of each run at the driver. All must be sound, with none missing."""
    ok(cluster.sh("sandbox verify --complete"))
    found = {}
    for event in map(json.loads, ok(cluster.sh("cat ~/.local/state/sandbox/runs/*.jsonl")).splitlines()):
        found.setdefault(event["run"], []).append(event)
    return found


def runs_in(found):
    return {run for result in found.values() for run in (result["run"], *result.get("lost", ()))}


def counts(cluster):
    return Counter(path for path, _, _ in cluster.requests())


def test_each_task_has_one_result_and_a_sound_record_although_one_node_dies_and_one_is_cut_off(cluster):
    cluster.add_workers("one", "two", "three")
    ok(
        cluster.sh("""git init -q; git config user.name Test; git config user.email test@example.test
            for name in sandbox psutil cryptography; do echo 'raise SystemExit' > $name.py; done
            echo 'filesystem.protect = ["~/**/*.lock"]' > sandbox.toml
            echo kept > a.lock; git add -A; git commit -qm first""")
    )
    tasks = [
        *(task(cluster, name) for name in "abc"),
        *(task(cluster, name, FOR_EVER) for name in ("killed", "cut")),
        *(task(cluster, name) for name in "def"),
        task(cluster, "commit", then="git add -A; git commit -qm second"),
        task(cluster, "large", then="head -c 3000000 /dev/urandom > large"),
        task(cluster, "protected", then="! echo changed > a.lock"),
        task(cluster, "probe", then=f"curl -s {cluster.address}; ! env | grep RAY_AUTH"),
    ]
    batch = batch_of(cluster, *tasks, flags=f"--allow {cluster.address}")
    process = cluster.start(batch)
    killed, cut = cluster.worker_of("killed"), cluster.worker_of("cut")
    assert cut.runs(FOR_EVER)
    killed.kill()
    cut.cut_off()
    eventually(lambda: not cut.runs(FOR_EVER), 50)
    assert "lost touch" in eventually(lambda: cut.sh(LOST_LOGS).stdout)
    eventually(lambda: "sandbox-task-" not in ok(cut.sh("ls /tmp")))
    cut.reconnect()

    found = results(done := finish(process))
    expected = {each["id"]: 1 for each in tasks} | {"killed": 2, "cut": 2}
    # Only the workers have the secret. The origin gets its placeholder, since it has no TLS.
    assert counts(cluster) == expected and {None, SECRET}.isdisjoint(
        header for *_, header in cluster.requests()
    )
    assert {name: int(result["stdout"].split()[1]) for name, result in found.items()} == expected
    assert "denied by the rule" in found["probe"]["blocked"][0]["reason"]

    events = records(cluster)
    assert events.keys() == runs_in(found) and SECRET not in json.dumps(events)
    for name, result in found.items():
        start, *rest = events[result["run"]]
        assert (start["user"], start["labels"]["task"]) == ("worker", name)
        assert f"/{name}" in [event.get("path") for event in rest if event["type"] == "network"]
    for name in ("killed", "cut"):
        [lost] = found[name]["lost"]
        assert events[lost][0]["labels"]["task"] == name and "lost" in events[lost][-1]["error"]
        assert lost in done.stderr and lost in ok(cluster.sh("sandbox runs"))

    assert "+attempt 2" in ok(cluster.sh(f"sandbox diff {found['cut']['run']}"))
    for name in ("commit", "cut", "killed", "large"):
        ok(cluster.sh(f"sandbox apply {found[name]['run']}"))
    shown = ok(cluster.sh("git log -1 --format=%s; cat cut.txt killed.txt; wc -c < large"))
    assert shown == "second\nattempt 2\nattempt 2\n3000000\n"

    assert results(cluster.sh(batch)) == found and counts(cluster) == expected
    for run in (found["a"]["run"], *found["cut"]["lost"]):
        ok(cluster.sh(f"mv ~/.local/state/sandbox/runs/{run}.jsonl ~/aside"))
        assert "missing" in cluster.sh("sandbox verify --complete").stdout
        ok(cluster.sh(f"mv ~/aside ~/.local/state/sandbox/runs/{run}.jsonl"))


def test_an_attempt_that_ends_while_its_node_is_cut_off_does_not_count_when_the_node_is_back(cluster):
    cluster.add_workers("one", "two")
    gate = f"until [ $n = 1 ] || [ $(curl -s {cluster.origin}/gate) -gt 20 ]; do sleep 1; done"
    process = cluster.start(batch_of(cluster, task(cluster, "late", "sleep 8", gate)))
    (cut := cluster.worker_of("late")).cut_off()
    assert cluster.worker_of("late", attempt=2) != cut
    cut.reconnect()
    found = results(finish(process))
    assert found["late"]["stdout"] == "attempt 2\n" and len(found["late"]["lost"]) == 1
    assert records(cluster).keys() == runs_in(found)
    assert "+attempt 2" in ok(cluster.sh("sandbox diff"))
    # Ray ends a node that it has given up.
    assert ok(docker("wait", cut.id)) != "0\n"


def test_a_node_that_cannot_start_a_sandbox_runs_nothing_and_a_batch_with_no_node_can_be_resumed(cluster):
    [unfit] = cluster.add_workers("unfit", flags=[])
    batch = batch_of(cluster, *(task(cluster, name) for name in "abcd"), task(cluster, "last", FOR_EVER))
    for result in results(cluster.sh(batch), 125).values():
        assert "on the node unfit" in result["error"] and "seccomp=unconfined" in result["error"]
    assert not cluster.requests()

    [fit] = cluster.add_workers("fit")
    process = cluster.start(batch)
    eventually(lambda: "last" in counts(cluster))
    fit.kill()
    unfit.kill()
    before = results(done := finish(process), 125)
    assert before and not any(result["error"] for result in before.values())
    assert "has no node that can run tasks" in done.stderr and "same command again" in done.stderr

    cluster.add_workers("new")
    found = results(cluster.sh(batch))
    assert len(found) == 5 and before.items() <= found.items() and found["last"]["lost"]
    assert counts(cluster) == dict.fromkeys("abcd", 1) | {"last": 2}
    assert runs_in(found) <= records(cluster).keys()


def test_a_batch_can_be_resumed_after_it_is_stopped_or_killed_or_loses_the_head(cluster):
    [worker] = cluster.add_workers("one")
    stuck = task(cluster, "stuck", then=f"[ $n = 4 ] || {FOR_EVER}")
    batch = batch_of(cluster, task(cluster, "quick"), stuck, flags="-j 1")

    def interrupted(attempt, interrupt):
        process = cluster.start(batch)
        cluster.worker_of("stuck", attempt)
        interrupt()
        return finish(process)

    first = results(interrupted(1, lambda: cluster.signal("TERM")), 143)
    assert not worker.runs(FOR_EVER)
    assert {events[-1]["error"] for events in records(cluster).values()} == {None, "the batch was stopped"}

    assert results(interrupted(2, lambda: cluster.signal("KILL")), 137) == first
    eventually(lambda: not worker.runs(FOR_EVER), 30)

    def lose_the_head():
        assert ok(worker.sh("ls /tmp")).count("sandbox-task-") == 1 and "/stuck" in ok(worker.sh(LOST_LOGS))
        cluster.head.kill()

    assert results(done := interrupted(3, lose_the_head), 125) == first
    assert "does not answer" in done.stderr and "same command again" in done.stderr

    for node in (cluster.head, cluster.driver, worker):
        ok(docker("restart", "--time=0", node.id))
        eventually(node.has_joined)
    found = results(cluster.sh(batch))
    assert found["quick"] == first["quick"] and counts(cluster) == {"quick": 1, "stuck": 4}
    assert len(found["stuck"]["lost"]) == 2 and runs_in(found) <= records(cluster).keys()

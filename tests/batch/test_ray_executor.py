import json
import subprocess
import sys
from pathlib import Path

from support.env import COMMAND, SECRET, ok, put

from sandbox import Policy
from sandbox.batch.transfer import pack_workspace


def test_each_task_has_one_result_although_a_node_dies_and_all_comes_back(env):
    env.repo()
    lines = (
        {"id": n, "command": ["sh", "-c", f"sleep 0.5; pwd; echo {n} >> a.txt; git commit -qam {n}"]}
        for n in range(8)
    )
    file = put(env.root / "tasks.jsonl", "".join(json.dumps(line) + "\n" for line in lines))
    apart = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    driver = [sys.executable, "-m", "support.ray_cluster", COMMAND, file]
    environ = env.environ | {
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_TMPDIR": str(env.root),
        "TMPDIR": str(env.root),
    }
    done = subprocess.run([*apart, *driver], env=environ, capture_output=True, text=True, timeout=170)
    results = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    assert sorted(str(each["id"]) for each in results) == [*"01234567", "probe"], done.stderr[-3000:]
    found = {each["id"]: each for each in results}
    assert [found[n]["exit_code"] for n in range(8)] == [0] * 8, found
    assert (
        str(env.work) not in found[7]["stdout"]
        and "denied by the rule" in found["probe"]["blocked"][0]["reason"]
    )
    ok(env.cli("verify"))
    assert "127.0.0.1" in ok(env.cli("logs", found["probe"]["run"])) and "+7" in ok(
        env.cli("diff", found[7]["run"])
    )
    ok(env.cli("apply", found[7]["run"]))
    assert env.host("git log -1 --format=%s; git status -s") == "7\n"


def test_what_is_hidden_here_is_not_sent(env):
    for name in (".env", "vault/key"):
        put(env.work / name, SECRET)
    put(env.work / "plain", "to be sent")
    parcel = pack_workspace(env.work, Policy(filesystem={"hide": ["vault"]}))
    assert b"to be sent" in parcel and SECRET.encode() not in parcel

import json
import subprocess
import sys
from pathlib import Path

from support.world import COMMAND, SECRET, ok, put

from sandbox import Policy
from sandbox.batch.parcels import pack_workspace


def test_each_task_has_one_result_although_a_node_dies_and_all_comes_back(world):
    world.repo()
    lines = (
        {"id": n, "command": ["sh", "-c", f"sleep 0.5; pwd; echo {n} >> a.txt; git commit -qam {n}"]}
        for n in range(8)
    )
    file = put(world.root / "tasks.jsonl", "".join(json.dumps(line) + "\n" for line in lines))
    apart = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    driver = [sys.executable, "-m", "support.ray_cluster", COMMAND, file]
    env = world.env | {
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_TMPDIR": str(world.root),
        "TMPDIR": str(world.root),
    }
    done = subprocess.run([*apart, *driver], env=env, capture_output=True, text=True, timeout=170)
    results = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    assert sorted(str(each["id"]) for each in results) == [*"01234567", "probe"], done.stderr[-3000:]
    found = {each["id"]: each for each in results}
    assert [found[n]["exit_code"] for n in range(8)] == [0] * 8, found
    assert (
        str(world.work) not in found[7]["stdout"]
        and "denied by the rule" in found["probe"]["blocked"][0]["reason"]
    )
    ok(world.cli("verify"))
    assert "127.0.0.1" in ok(world.cli("logs", found["probe"]["run"])) and "+7" in ok(
        world.cli("diff", found[7]["run"])
    )
    ok(world.cli("apply", found[7]["run"]))
    assert world.host("git log -1 --format=%s; git status -s") == "7\n"


def test_what_is_hidden_here_is_not_sent(world):
    for name in (".env", "vault/key"):
        put(world.work / name, SECRET)
    put(world.work / "plain", "to be sent")
    parcel = pack_workspace(world.work, Policy(filesystem={"hide": ["vault"]}))
    assert b"to be sent" in parcel and SECRET.encode() not in parcel

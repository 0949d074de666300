from support.env import ok, put


def test_a_batch_holds_its_changes_unless_told_to_work_in_place(env):
    tasks = put(env.root / "tasks.jsonl", '{"id": "a", "command": ["touch", "new"]}')
    ok(env.cli("batch", tasks))
    assert not (env.work / "new").exists()
    ok(env.cli("batch", tasks, "--in-place"))
    assert (env.work / "new").exists()


def test_a_task_that_was_stopped_fails_the_batch_and_is_not_said_not_to_have_run(env):
    line = '{"id": 1, "command": ["sh", "-c", "head -c 3000000 /dev/zero > /tmp/large"]}'
    done = env.cli("batch", put(env.root / "tasks.jsonl", line), "--disk", "2M")
    assert done.returncode == 125 and done.stderr.endswith("1 stopped\n")

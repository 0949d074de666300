from support.env import ok, put


def test_a_batch_holds_its_changes_unless_told_to_work_in_place(env):
    tasks = put(env.root / "tasks.jsonl", '{"id": "a", "command": ["touch", "new"]}')
    ok(env.cli("batch", tasks))
    assert not (env.work / "new").exists()
    ok(env.cli("batch", tasks, "--in-place"))
    assert (env.work / "new").exists()

from support.records import cli, objects


def test_a_summary_adds_up_bytes_and_counted_floods_but_not_lookups(two_runs):
    rows = objects("logs", "--summary")
    assert [list(row.values())[:5] for row in rows] == [
        ["a.example.test", 2, 0, 40_000_001, 5],
        ["other.test", 1, 0, 5, 6],
        ["b.example.test", 1000, 1000, 0, 0],
    ]
    assert rows[0]["first_seen"] == objects("logs", "--type", "network")[0]["time"]
    assert cli("logs", "--summary", "--verdict", "deny").stdout.split("\n")[1].split()[:2] == [
        "b.example.test",
        "1,000",
    ]


def test_one_command_says_which_tool_call_sent_the_most(two_runs):
    top = objects("logs", "--by", "call")[0]
    assert (top["run"], top["call"], top["sent"], top["what"]) == (
        two_runs[1].id,
        "c1",
        40_000_000,
        "Bash upload",
    )

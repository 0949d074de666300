from support.scripted import call


def test_tasks_are_kept_with_the_conversation(agent):
    agent(
        [
            call("TaskCreate", subject="one", description="more"),
            call("TaskCreate", subject="two"),
            call("TaskUpdate", id="2", status="completed"),
        ]
    )
    outputs = agent(
        [call("TaskList"), call("TaskGet", id=1), call("TaskGet", id=3)], flags=["--resume", "last"]
    ).outputs
    assert outputs[3:] == [
        "1. [pending] one\n2. [completed] two",
        "1. [pending] one\nmore",
        "Error: there is no task 3",
    ]

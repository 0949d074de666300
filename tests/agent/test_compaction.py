import json

from support.scripted import call


def test_a_long_conversation_is_compacted(agent):
    def step(_, request):
        if request.get("tool_choice") == "none":
            return "the summary"
        return (
            "done"
            if "the summary" in json.dumps(request)
            else call("Bash", command=f"seq 900 -{len(request['input'])} 1; seq 900")
        )

    model = agent(*[step] * 20, config="agent.context_window = 6000")
    last = json.dumps(model.requests[-1]["input"])
    assert "the task" in last and "<permissions>" in last and model.outputs == []

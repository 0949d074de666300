from support.scripted import call


def test_a_repeated_call_is_pointed_out_and_then_ends_the_run(agent):
    model = agent(*[call("Glob", pattern="*")] * 20, status=1)
    assert "made this very call before" in model.outputs[-1] and len(model.requests) < 8

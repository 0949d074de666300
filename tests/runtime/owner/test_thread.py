import pytest

from sandbox import Sandbox, SandboxError


@pytest.mark.parametrize(
    "fail",
    [lambda thread: thread._owner.session.abort("a mount was lost"), lambda _: 1 / 0],
    ids=["guard", "bug"],
)
def test_a_failure_in_the_event_loop_stops_the_sandbox(env, fail):
    with Sandbox() as box:
        process = box.spawn(["cat"])
        assert box.run(["true"]).exit_code == 0
        thread = box._connection._transport
        thread._loop.soon(lambda: fail(thread))
        for use in (lambda: process.wait(10), lambda: box.run(["true"])):
            with pytest.raises(SandboxError, match="the run was stopped"):
                use()
    assert "the run was stopped" in env.events()[-1]["error"]

import os

from sandbox.audit import run_state


def test_a_run_is_live_until_its_marker_is_released_although_a_fork_holds_it(env):
    marker = run_state.RunMarker("abc")
    env.cleanup.callback(os.close, os.dup(marker._descriptor))  # What a forked child would inherit.
    assert run_state.is_live("abc")
    marker.release(signed=False)
    assert not run_state.is_live("abc") and run_state.was_opened("abc")

from support import forkserver


def test_commands_start_warm_unless_this_is_the_cold_pass(env):
    """Without a fork server every command falls back to a cold start, and the other tests would not notice."""
    if forkserver.ENABLED:
        forkserver.start(env)
    assert forkserver.serves(env) == forkserver.ENABLED

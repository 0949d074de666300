"""`sandbox stop`: end a named sandbox's processes."""

from sandbox.cli.names import Name
from sandbox.review.store import ChangeStore
from sandbox.runtime import lifecycle
from sandbox.util.text import say


def command(name: Name) -> None:
    """Stop a sandbox, and sign its record. It keeps its policy, home and held changes, but not /tmp.

    Commands get SIGTERM, and two seconds to end.
    """
    state = lifecycle.stop(name)
    for message in (*state.messages, *filter(None, [state.failure])):
        say(message)
    if state.run and (store := ChangeStore(state.run)).exists() and store.load().may_have_pending:
        say(f"changes are held for review: sandbox diff {name}, then apply or discard")

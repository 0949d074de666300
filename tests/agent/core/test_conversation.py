import pytest
from sandbox_first_agent.core.conversation import Conversation, conversation_path, message

from sandbox import SandboxError


def test_a_saved_conversation_loads_despite_a_partial_line_but_not_from_a_newer_release(env):
    conversation = Conversation(str(env.work))
    conversation.save_as("run")
    conversation.add([message("user", "kept")])
    path = conversation_path("run")
    path.write_text(path.read_text() + '{"add": [')
    assert Conversation.load("run").items == conversation.items and path.stat().st_mode & 0o077 == 0
    path.write_text(path.read_text().replace('"v":2', '"v":3'))
    with pytest.raises(SandboxError, match="newer release"):
        Conversation.load("run")

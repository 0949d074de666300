import json

import pytest
from sandbox_first_agent.extensions.hooks import parsing

from sandbox.policy.extension_tables import Hook

ALLOW = json.dumps({"hookSpecificOutput": {"permissionDecision": "allow"}})
MISSING = "python3: can't open file '/a.py': [Errno 2] No such file or directory"


@pytest.mark.parametrize(
    ("event", "on_failure", "code", "stdout", "stderr", "blocks"),
    [
        ("PreToolUse", None, 1, ALLOW, "", True),
        ("PreToolUse", None, 2, ALLOW, "", True),
        ("PreToolUse", "continue", 1, ALLOW, "", False),
        ("PreToolUse", "continue", 1, '{"decision": "block"}', "", True),
        ("PreToolUse", None, 0, '{"permissionDecision": "deny"}', "", True),
        ("PreToolUse", None, 0, '{"permissionDecision": "allow"}', "", False),
        ("PreToolUse", None, 0, '{"hookSpecificOutput": {"permissionDecision": "defer"}}', "", True),
        ("UserPromptSubmit", None, 1, "", "", False),
        ("UserPromptSubmit", None, 127, "", "", True),
        ("UserPromptSubmit", "block", None, "", "", True),
        ("Stop", "block", 1, "", "", False),
        ("Stop", None, 2, "", MISSING, False),
        ("Stop", None, 2, "", f"the tests fail:\n{MISSING}", True),
    ],
)
def test_what_blocks_and_that_none_of_it_approves(event, on_failure, code, stdout, stderr, blocks):
    result = parsing.parse(event, Hook(command="x", on_failure=on_failure), code, stdout, stderr)
    assert (bool(result.block), result.decision) == (blocks, None)


@pytest.mark.parametrize(
    ("response", "text"),
    [
        ("new", "new"),
        ({"stdout": "private", "output": "new"}, "new"),
        ({"stdout": "new", "stderr": "more", "output": "private"}, "new\nmore"),
        ({"type": "text", "file": {"content": "new"}, "output": "private"}, "new"),
        ([{"type": "text", "text": "new"}], "new"),
        ({"result": "new", "output": "private", "success": True}, '{"result": "new"}'),
    ],
)
def test_a_replaced_output_has_nothing_of_the_original(response, text):
    assert parsing.text_of_response(response, "private") == text

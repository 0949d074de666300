"""Reads what a hook has answered: exit status 2 to block, and optional JSON on stdout. Nothing here does I/O."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sandbox.policy.extension_tables import Hook

_BLOCKED = "a hook blocked it"
_MAX_TEXT = 100_000
_STOPS = ("Stop", "SubagentStop")
_CANNOT_START = (126, 127)


@dataclass(frozen=True)
class HookResult:
    block: str = ""  # Why it refuses.
    failure: str = ""
    decision: str | None = None  # `allow` or `ask`.
    reason: str = ""
    arguments: Mapping[str, Any] | None = None
    tool_output: object = None
    context: str = ""  # For the model.
    message: str = ""  # For the user.
    halt: bool = False


def parse(event: str, hook: Hook, code: int | None, stdout: str, stderr: str) -> HookResult:
    result = HookResult()
    if stdout.startswith("{"):
        try:
            result = _from_json(json.loads(stdout))
        except (ValueError, TypeError, AttributeError, RecursionError):
            result = HookResult(failure=f"a {event} hook printed JSON that cannot be understood")
    elif code == 0 and event in ("UserPromptSubmit", "SessionStart"):
        result = HookResult(context=_text(stdout))
    # Python exits with 2 if its script is missing. The model cannot repair that, so it is not sent back.
    is_missing = event in _STOPS and not stdout and re.fullmatch(r".*can't open file .*directory", stderr)
    if code == 2 and not is_missing:
        return replace(result, block=result.block or _text(stderr) or _BLOCKED, failure="", decision=None)
    if code != 0:
        how = "timed out" if code is None else f"failed with status {code}: {stderr[:500]}"
        decision = None if result.decision == "allow" else result.decision
        result = replace(result, failure=f"a {event} hook {how}", decision=decision, arguments=None)
    if result.failure and not result.block and _fails_closed(event, hook, code):
        return replace(result, block=result.failure)
    return result


def _fails_closed(event: str, hook: Hook, code: int | None) -> bool:
    if hook.on_failure:
        return hook.on_failure == "block" and event not in _STOPS
    return event == "PreToolUse" or (event == "UserPromptSubmit" and code in _CANNOT_START)


def _from_json(output: Mapping[str, Any]) -> HookResult:
    specific = output.get("hookSpecificOutput") or {}
    request = specific.get("decision") or {}  # A PermissionRequest hook's.
    older = {"approve": "allow"}.get(output.get("decision", ""))
    decision = specific.get("permissionDecision") or request.get("behavior") or older
    if decision not in (None, "allow", "ask", "deny"):
        raise ValueError
    halt = output.get("continue") is False or request.get("interrupt") is True
    reason = _text(
        specific.get("permissionDecisionReason")
        or request.get("message")
        or output.get("reason")
        or output.get("stopReason")
    )
    # A denial counts even if it is misplaced, and an approval does not.
    refuses = halt or {"deny", "block"} & {decision, output.get("decision"), output.get("permissionDecision")}
    arguments = specific.get("updatedInput") or request.get("updatedInput")
    return HookResult(
        block=(reason or _BLOCKED) if refuses else "",
        decision=None if refuses else decision,
        reason=reason,
        arguments=dict(arguments) if arguments else None,
        tool_output=specific.get("updatedToolOutput", specific.get("updatedMCPToolOutput")),
        context=_text(specific.get("additionalContext")),
        message=_text(output.get("systemMessage")),
        halt=halt,
    )


def _text(value: object) -> str:
    return str(value or "")[:_MAX_TEXT]


def text_of_response(response: object, original: str) -> str:
    """What the model is shown of a `tool_response` that a hook has changed. `original` is the tool's own text."""
    match response:
        case str():
            return response
        case {"output": str(text)} if text != original:
            return text
        case {"stdout": str(stdout), **rest}:
            return "\n".join(filter(None, (stdout, str(rest.get("stderr") or ""))))
        case {"file": {"content": str(text)}} | {"type": "text", "text": str(text)}:
            return text
        case list():
            return "\n".join(text_of_response(part, original) for part in response)
        case dict():
            # A hook that redacts one field may echo `output`, which still has the whole text.
            response = {key: value for key, value in response.items() if key not in ("output", "success")}
    return json.dumps(response, ensure_ascii=False)

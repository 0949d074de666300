"""Writes a conversation as Claude Code's transcript: one JSON object a line, each with a Messages API message."""

import json
import uuid
from collections.abc import Iterable
from typing import Any

from ...core.conversation import Item, text_of


def render(items: Iterable[Item], session: str, cwd: str, agent_id: str | None = None) -> str:
    """Only the messages, the calls and their results. Instructions, reasoning and images are left out."""
    lines, parent = [], None
    for number, message in enumerate(filter(None, map(_message, items))):
        own = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{session} {agent_id} {number}"))
        entry = {"parentUuid": parent, "isSidechain": bool(agent_id), "type": message["role"]}
        entry |= {"message": message, "uuid": own, "cwd": cwd, "sessionId": session}
        # With no spaces, since hooks search for text such as "role":"assistant".
        lines.append(json.dumps(entry | ({"agentId": agent_id} if agent_id else {}), separators=(",", ":")))
        parent = own
    return "".join(f"{line}\n" for line in lines)


def _message(item: Item) -> dict[str, Any] | None:
    match item:
        case {"type": "message", "role": "user"}:
            return {"role": "user", "content": text_of(item)}
        case {"type": "message", "role": "assistant"}:
            return {"role": "assistant", "content": [{"type": "text", "text": text_of(item)}]}
        case {"type": "function_call", "call_id": call, "name": name, "arguments": arguments}:
            block = {"type": "tool_use", "id": call, "name": name, "input": json.loads(arguments)}
            return {"role": "assistant", "content": [block]}
        case {"type": "function_call_output", "call_id": call}:
            block = {"type": "tool_result", "tool_use_id": call, "content": text_of(item)}
            return {"role": "user", "content": [block]}
    return None

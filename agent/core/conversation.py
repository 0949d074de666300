"""A conversation's history and state, appended to a JSON-lines file after every step."""

import json
import os
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from sandbox.util import paths
from sandbox.util.errors import SandboxError

from .images import Image

VERSION = 2  # Since 2, the state has the run's policy.
_IMAGE_SIZE = 6000  # An image costs about as many tokens as this much text, however large its file.
Item = dict[str, Any]  # An input item of the Responses API.


def message(role: str, text: str, images: Sequence[Image] = ()) -> Item:
    content = [{"type": "input_text", "text": text}, *_image_parts(images)]
    return {"type": "message", "role": role, "content": content}


def call_output(call: str, text: str, images: Sequence[Image] = ()) -> Item:
    parts = [{"type": "input_text", "text": text}, *_image_parts(images)]
    return {"type": "function_call_output", "call_id": call, "output": parts if images else text}


def _image_parts(images: Sequence[Image]) -> list[dict[str, str]]:
    return [{"type": "input_image", "image_url": image.data_url, "detail": "auto"} for image in images]


def parts_of(item: Item) -> list[Item]:
    """The texts and images of a message or of a call's output."""
    content = item.get("content") or item.get("output") or []
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


def is_image(part: Item) -> bool:
    return part.get("type") == "input_image"


def text_of(item: Item) -> str:
    return "".join(part.get("text") or part.get("refusal") or "" for part in parts_of(item))


def conversation_path(run: str) -> Path:
    return paths.state() / "conversations" / run / "conversation.jsonl"


class Conversation:
    """`items` only grows, until it is compacted. `state` holds other JSON values that a resumed run needs."""

    def __init__(self, workspace: str) -> None:
        self.workspace, self.version = workspace, VERSION
        self.items: list[Item] = []
        self.state: dict[str, Any] = {}
        self.size = 0  # Of the items, in bytes of text.
        self._path: Path | None = None
        self._lock = threading.Lock()

    @classmethod
    def load(cls, run: str) -> "Conversation":
        path = conversation_path(run)
        try:
            # Anything after the last line feed is a partial line, left by a run that was killed.
            header, *entries = map(json.loads, path.read_bytes().split(b"\n")[:-1])
            if header["v"] > VERSION:
                raise SandboxError(f"{path} was written by a newer release: upgrade to resume it")
            conversation = cls(header["workspace"])
            conversation.version = header["v"]
            for entry in entries:
                conversation._append(entry)
            # Before the state said whose reasoning the items hold, only the policy did.
            if agent := conversation.state.get("policy", {}).get("policy", {}).get("agent"):
                origin = ["responses", agent.get("base_url"), agent.get("model")]
                conversation.state.setdefault("model", origin)
        except FileNotFoundError:
            raise SandboxError(f"run {run} has no conversation; `sandbox runs` lists the others") from None
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise SandboxError(f"cannot read the conversation {path}: {error}") from None
        return conversation

    def save_as(self, run: str) -> None:
        """Write the conversation so far under `run`, and append each later step as it happens."""
        header = {"v": VERSION, "run": run, "workspace": self.workspace}
        with self._lock:
            self._path = conversation_path(run)
            try:
                paths.replace_file(
                    self._path, json_line(header) + json_line({"add": self.items, "state": self.state})
                )
            except OSError as error:
                raise self._save_error(error) from None

    def add(self, items: Iterable[Item], **state: object) -> None:
        self._append({"add": list(items)} | ({"state": state} if state else {}))

    def set_state(self, key: str, value: object) -> None:
        self._append({"state": {key: value}})

    def replace_history(self, items: Iterable[Item], **state: object) -> None:
        """Replace the history by `items`. The old history stays in the file."""
        self._append({"restart": True, "add": list(items), "state": state})

    def unanswered_calls(self) -> list[str]:
        """The ids of the tool calls that have no output."""
        answered = {item["call_id"] for item in self.items if item["type"] == "function_call_output"}
        calls = (item["call_id"] for item in self.items if item["type"] == "function_call")
        return [call for call in calls if call not in answered]

    def _append(self, entry: dict[str, Any]) -> None:
        line = json_line(entry)
        # A round trip, so that we hold exactly what a resumed run will read, and share no object with the
        # caller.
        entry = json.loads(line)
        with self._lock:
            if entry.get("restart"):
                self.items, self.size = [], 0
            if added := entry.get("add"):
                self.items += added
                self.size += len(json_line(added) if "state" in entry else line)
                images = (part for item in added for part in parts_of(item) if is_image(part))
                self.size += sum(_IMAGE_SIZE - len(image["image_url"]) for image in images)
            self.state.update(entry.get("state", {}))
            if self._path:
                try:
                    with open(
                        self._path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)
                    ) as file:
                        file.write(line)
                except OSError as error:
                    raise self._save_error(error) from None

    def _save_error(self, error: OSError) -> SandboxError:
        return SandboxError(f"cannot save the conversation in {self._path}: {error.strerror}")


def json_line(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace") + b"\n"

"""A conversation, and the file that it is appended to after every step."""

import json
import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sandbox.util import paths
from sandbox.util.errors import SandboxError

VERSION = 1
Item = dict[str, Any]  # An input item of the Responses API.


def message(role: str, text: str) -> Item:
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


def call_output(call: str, text: str) -> Item:
    return {"type": "function_call_output", "call_id": call, "output": text}


def text_of(item: Item) -> str:
    """The text of a message."""
    content = item.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part.get("text") or part.get("refusal") or "" for part in content)


def stored_at(run: str) -> Path:
    return paths.state() / "conversations" / run / "conversation.jsonl"


class Conversation:
    """`items` only grows, until it is compacted. `state` holds what else must outlast a restart, as JSON."""

    def __init__(self, workspace: str) -> None:
        self.workspace = workspace
        self.items: list[Item] = []
        self.state: dict[str, Any] = {}
        self.size = 0  # Of the items, in bytes.
        self._path: Path | None = None
        self._lock = threading.Lock()

    @classmethod
    def load(cls, run: str) -> "Conversation":
        path = stored_at(run)
        try:
            # What follows the last line feed was being written when the run was killed.
            header, *entries = map(json.loads, path.read_bytes().split(b"\n")[:-1])
            if header["v"] > VERSION:
                raise SandboxError(f"{path} was written by a newer release: upgrade to resume it")
            conversation = cls(header["workspace"])
            for entry in entries:
                conversation._enter(entry)
        except FileNotFoundError:
            raise SandboxError(f"run {run} has no conversation; `sandbox runs` lists the others") from None
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise SandboxError(f"cannot read the conversation {path}: {error}") from None
        return conversation

    def keep_as(self, run: str) -> None:
        """Store all of it under `run`, and each later step as it happens."""
        header = {"v": VERSION, "run": run, "workspace": self.workspace}
        with self._lock:
            self._path = stored_at(run)
            try:
                paths.replace_file(
                    self._path, _line(header) + _line({"add": self.items, "state": self.state})
                )
            except OSError as error:
                raise self._failure(error) from None

    def add(self, items: Iterable[Item], **state: object) -> None:
        self._enter({"add": list(items)} | ({"state": state} if state else {}))

    def remember(self, key: str, value: object) -> None:
        self._enter({"state": {key: value}})

    def restart(self, items: Iterable[Item], **state: object) -> None:
        """Put `items` in the place of the history, which stays in the file."""
        self._enter({"restart": True, "add": list(items), "state": state})

    def unanswered(self) -> list[str]:
        """The calls that have no output."""
        answered = {item["call_id"] for item in self.items if item["type"] == "function_call_output"}
        calls = (item["call_id"] for item in self.items if item["type"] == "function_call")
        return [call for call in calls if call not in answered]

    def _enter(self, entry: dict[str, Any]) -> None:
        line = _line(entry)
        entry = json.loads(line)  # Exactly what a resumed run will read, and shared with no caller.
        with self._lock:
            if entry.get("restart"):
                self.items, self.size = [], 0
            if added := entry.get("add"):
                self.items += added
                self.size += len(_line(added) if "state" in entry else line)
            self.state.update(entry.get("state", {}))
            if self._path:
                try:
                    with open(
                        self._path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)
                    ) as file:
                        file.write(line)
                except OSError as error:
                    raise self._failure(error) from None

    def _failure(self, error: OSError) -> SandboxError:
        return SandboxError(f"cannot save the conversation in {self._path}: {error.strerror}")


def _line(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace") + b"\n"

"""Turns the `hooks` of Claude Code's settings into our [hooks] table."""

import re
from pathlib import Path
from typing import Any

from sandbox.policy.extension_tables import Hooks
from sandbox.util import paths

from ..permissions.settings import Notify


def names_user_hooks(command: str) -> bool:
    return f"{paths.home()}/.claude/hooks/" in re.sub(
        r"~|\$HOME|\$\{HOME\}", lambda _: str(paths.home()), command
    ).replace('"', "")


def table(path: Path, given: dict[str, Any], notify: Notify) -> dict[str, list[dict[str, Any]]]:
    found: dict[str, list[dict[str, Any]]] = {}
    for event, groups in (given.get("hooks") or {}).items():
        for group in groups:
            for hook in group["hooks"]:
                if event not in Hooks.model_fields or hook.get("type", "command") != "command":
                    notify(
                        f"{path}: not supported, and passed over: a {event} hook of type {hook.get('type')}"
                    )
                    continue
                timeout = {"timeout": hook["timeout"]} if "timeout" in hook else {}
                matcher = group.get("matcher") or ""
                found.setdefault(event, []).append(
                    {"command": hook["command"], "matcher": matcher, **timeout}
                )
    return found

"""Hooks, in Claude Code's protocol: JSON on stdin, exit 2 to block, and JSON on stdout for more."""

import json
import os
import re
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from sandbox.policy.extension_tables import Hook
from sandbox.policy.files import Layer
from sandbox.policy.layers import user_file
from sandbox.util.errors import PolicyError

from ..core.hooks import HookDecision, HookPoints
from ..core.tool import Refused, ToolContext, ToolOutput
from ..environment import SandboxEnvironment
from ..permissions.rules import stands_for
from ..permissions.settings import Tell
from ..tools import patchformats, shell
from .host import ExtensionHost


@dataclass(frozen=True)
class _Reply:
    block: str | None = None
    failure: str | None = None
    decision: str | None = None
    reason: str = ""
    arguments: Mapping[str, Any] | None = None
    context: str = ""
    halt: bool = False


class HookRunner(HookPoints):
    def __init__(
        self, host: ExtensionHost, env: SandboxEnvironment, layers: Sequence[Layer], tell: Tell
    ) -> None:
        self._agent, self._env, self._notify, self._hooks = host, env, tell, env.policy.hooks
        own = [layer.tables.get("hooks", {}) for layer in layers if layer.source == str(user_file())]
        for event, hooks in self._hooks:
            vouched = [Hook(**each) for table in own for each in table.get(event, ())]
            if stray := next((hook for hook in hooks if hook.host and hook not in vouched), None):
                raise PolicyError(
                    f"the hook {stray.command!r} asks to run on the host, which only {user_file()} may"
                )

    def pre_tool_use(self, tool: str, arguments: Mapping[str, Any], context: ToolContext) -> HookDecision:
        ruling = HookDecision()
        for reply in self._about_tool("PreToolUse", tool, arguments, context):
            if reply.failure or reply.block or reply.decision == "deny":
                return HookDecision("deny", reply.failure or reply.block or reply.reason)
            if reply.arguments is not None:
                ruling = replace(ruling, arguments=reply.arguments)
            if reply.decision == "ask" or (reply.decision == "allow" and not ruling.decision):
                ruling = replace(
                    ruling, decision="ask" if reply.decision == "ask" else "allow", reason=reply.reason
                )
        return ruling

    def post_tool_use(
        self, tool: str, arguments: Mapping[str, Any], output: ToolOutput, context: ToolContext
    ) -> ToolOutput:
        response = {"output": output.text, "success": output.ok}
        replies = self._about_tool("PostToolUse", tool, arguments, context, tool_response=response)
        notes = [f"\n[hook] {text}" for reply in replies if (text := reply.block or reply.context)]
        return replace(output, text=output.text + "".join(notes))

    def user_prompt_submit(self, prompt: str) -> str:
        replies = [
            self._run("UserPromptSubmit", hook, prompt=prompt) for hook in self._hooks.UserPromptSubmit
        ]
        if blocked := next((reply.block for reply in replies if reply.block), None):
            raise Refused(f"a hook refused the prompt: {blocked}")
        return "\n".join(reply.context for reply in replies if reply.context)

    def stop(self, answer: str, continued: bool) -> str | None:
        fields = {"stop_hook_active": continued, "last_assistant_message": answer}
        replies = [self._run("Stop", hook, **fields) for hook in self._hooks.Stop]
        return (
            None
            if any(reply.halt for reply in replies)
            else "\n".join(r.block for r in replies if r.block) or None
        )

    def _about_tool(
        self, event: str, tool: str, arguments: Mapping[str, Any], context: ToolContext, **more: object
    ) -> Iterator[_Reply]:
        # A hook that guards files by `file_path` must not be got round by way of a patch.
        names = stands_for(tool)
        for hook in getattr(self._hooks, event):
            if hook.matcher in ("", "*") or any(re.fullmatch(hook.matcher, name) for name in names):
                for given in _inputs(tool, arguments, context):
                    yield self._run(
                        event, hook, tool_name=tool, tool_input=given, tool_use_id=context.call, **more
                    )

    def _run(self, event: str, hook: Hook, **fields: object) -> _Reply:
        agent, env = self._agent, self._env
        folder = env.workspace if hook.host else env.to_guest_path(env.workspace)
        common = {"session_id": env.run_id, "cwd": folder, "permission_mode": agent.permission_mode}
        message = json.dumps(common | {"hook_event_name": event} | fields).encode()
        argv, variables = shell.argv_for(hook.command), {"CLAUDE_PROJECT_DIR": folder}
        if hook.host:
            code, stdout, stderr = _on_host(hook, message, {**env.run_config.environ, **variables})
        else:
            done = env.run(argv, agent.interrupt, timeout=hook.timeout, input=message, env=variables)
            code, stdout, stderr = None if done.timed_out else done.exit_code, done.stdout, done.stderr
        reply = _read(
            event, code, *(data.decode("utf-8-sig", "replace").strip()[:100_000] for data in (stdout, stderr))
        )
        if reply.failure:
            self._notify(f"{reply.failure} ({hook.command[:200]})")
        if reply.halt and event in ("PreToolUse", "PostToolUse"):
            agent.interrupt.set()
        return reply


def _inputs(tool: str, arguments: Mapping[str, Any], context: ToolContext) -> list[Mapping[str, Any]]:
    """Hooks expect `file_path` to be absolute."""
    if tool == "ApplyPatch":
        names = patchformats.file_names(arguments["patch"])
    elif tool in ("Read", "Write", "Edit"):
        names = [arguments["file_path"]]
    else:
        return [arguments]
    return [{**arguments, "file_path": context.path(name)} for name in dict.fromkeys(names)]


def _on_host(hook: Hook, message: bytes, env: Mapping[str, str]) -> tuple[int | None, bytes, bytes]:
    """It starts outside the workspace, so that it picks up nothing there by accident."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        ["/bin/sh", "-c", hook.command],
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        cwd="/",
        env=env,
        start_new_session=True,
    ) as process:
        try:
            stdout, stderr = process.communicate(message, hook.timeout)
        except subprocess.TimeoutExpired:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            return None, b"", b""
    return process.returncode, stdout, stderr


def _read(event: str, code: int | None, stdout: str, stderr: str) -> _Reply:
    if code == 2:
        return _Reply(block=stderr or "a hook blocked it")
    if code != 0:
        how = "timed out" if code is None else f"failed with status {code}: {stderr[:500]}"
        return _Reply(failure=f"a {event} hook {how}")
    if not stdout.startswith("{"):
        return _Reply(context=stdout if event == "UserPromptSubmit" else "")
    try:
        said = json.loads(stdout)
        specific, halt = said.get("hookSpecificOutput") or {}, said.get("continue") is False
        decision = specific.get("permissionDecision") or {"approve": "allow"}.get(said.get("decision"))
        reason = str(
            specific.get("permissionDecisionReason") or said.get("reason") or said.get("stopReason") or ""
        )
        if decision not in (None, "allow", "ask", "deny"):
            raise ValueError
        block = (reason or "a hook blocked it") if halt or said.get("decision") == "block" else None
        arguments = dict(specific["updatedInput"]) if specific.get("updatedInput") else None
        return _Reply(
            block, None, decision, reason, arguments, str(specific.get("additionalContext") or ""), halt
        )
    except (ValueError, TypeError, AttributeError, RecursionError):
        return _Reply(failure=f"a {event} hook printed JSON that cannot be understood")

"""Runs hooks by Claude Code's protocol: JSON on stdin, exit status 2 to block, and optional JSON on stdout."""

import json
import os
import re
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from sandbox.filesystem.programs import is_project_environment
from sandbox.policy.extension_tables import Hook
from sandbox.policy.taint import Taint
from sandbox.util import paths
from sandbox.util.errors import PolicyError

from ..core.hooks import HookDecision, HookPoints
from ..core.tool import Refused, ToolContext, ToolOutput
from ..environment import SandboxEnvironment
from ..permissions.rules import equivalent_names
from ..permissions.settings import Notify
from ..tools import patchformats, shell
from . import planted_code
from .host import HookHost

_NOT_FOUND_HINT = b"a host hook's PATH has no project's folders; name the program by its whole path"


@dataclass(frozen=True)
class _HookResult:
    block: str | None = None
    failure: str | None = None
    decision: str | None = None
    reason: str = ""
    arguments: Mapping[str, Any] | None = None
    context: str = ""
    halt: bool = False


class HookRunner(HookPoints):
    """Hooks run in the agent's sandbox, except those with `host`, which `configure` has checked."""

    def __init__(self, host: HookHost, env: SandboxEnvironment, notify: Notify) -> None:
        self._agent, self._env, self._notify, self._hooks = host, env, notify, env.policy.hooks

    def pre_tool_use(self, tool: str, arguments: Mapping[str, Any], context: ToolContext) -> HookDecision:
        hook_decision = HookDecision()
        for result in self._run_tool_hooks("PreToolUse", tool, arguments, context):
            if result.failure or result.block or result.decision == "deny":
                return HookDecision("deny", result.failure or result.block or result.reason)
            if result.arguments is not None:
                hook_decision = replace(hook_decision, arguments=result.arguments)
            if result.decision == "ask" or (result.decision == "allow" and not hook_decision.decision):
                hook_decision = replace(
                    hook_decision,
                    decision="ask" if result.decision == "ask" else "allow",
                    reason=result.reason,
                )
        return hook_decision

    def post_tool_use(
        self, tool: str, arguments: Mapping[str, Any], output: ToolOutput, context: ToolContext
    ) -> ToolOutput:
        response = {"output": output.text, "success": output.ok}
        results = self._run_tool_hooks("PostToolUse", tool, arguments, context, tool_response=response)
        notes = [f"\n[hook] {text}" for result in results if (text := result.block or result.context)]
        return replace(output, text=output.text + "".join(notes))

    def user_prompt_submit(self, prompt: str) -> str:
        results = [
            self._run("UserPromptSubmit", hook, prompt=prompt) for hook in self._hooks.UserPromptSubmit
        ]
        if blocked := next((result.block for result in results if result.block), None):
            raise Refused(f"a hook refused the prompt: {blocked}")
        return "\n".join(result.context for result in results if result.context)

    def stop(self, answer: str, continued: bool) -> str | None:
        fields = {"stop_hook_active": continued, "last_assistant_message": answer}
        results = [self._run("Stop", hook, **fields) for hook in self._hooks.Stop]
        if any(result.halt for result in results):
            return None
        return "\n".join(result.block for result in results if result.block) or None

    def _run_tool_hooks(
        self, event: str, tool: str, arguments: Mapping[str, Any], context: ToolContext, **extra: object
    ) -> Iterator[_HookResult]:
        # A hook that guards files by `file_path` must also see each file of an ApplyPatch.
        names = equivalent_names(tool)
        for hook in getattr(self._hooks, event):
            if hook.matcher in ("", "*") or any(re.fullmatch(hook.matcher, name) for name in names):
                for tool_input in _tool_inputs(tool, arguments, context):
                    yield self._run(
                        event, hook, tool_name=tool, tool_input=tool_input, tool_use_id=context.call, **extra
                    )

    def _run(self, event: str, hook: Hook, **fields: object) -> _HookResult:
        agent, env = self._agent, self._env
        folder = env.workspace if hook.host else env.to_guest_path(env.workspace)
        cwd = env.cwd if hook.host else env.to_guest_path(env.cwd)
        common = {"session_id": env.run_id, "cwd": cwd, "permission_mode": agent.permission_mode}
        message = json.dumps(common | {"hook_event_name": event} | fields).encode()
        argv, variables = shell.shell_argv(hook.command), {"CLAUDE_PROJECT_DIR": folder}
        if hook.host:
            environ = {**env.run_config.environ, **variables}
            code, stdout, stderr = _run_on_host(hook, message, environ, env.taint())
        else:
            done = env.run(
                argv, agent.interrupt, timeout=hook.timeout, input=message, env=variables, cwd=env.workspace
            )
            code, stdout, stderr = None if done.timed_out else done.exit_code, done.stdout, done.stderr
        result = _parse_output(
            event, code, *(data.decode("utf-8-sig", "replace").strip()[:100_000] for data in (stdout, stderr))
        )
        if result.decision == "allow" and hook.command in env.provenance.guard_hooks:
            result = replace(result, decision=None)
        if result.failure:
            self._notify(f"{result.failure} ({hook.command[:200]})")
        if result.halt and event in ("PreToolUse", "PostToolUse"):
            agent.interrupt.set()
        return result


def _tool_inputs(tool: str, arguments: Mapping[str, Any], context: ToolContext) -> list[Mapping[str, Any]]:
    """The inputs to run a hook with: one for each file that the call names, with `file_path` made absolute."""
    if tool == "ApplyPatch":
        names = patchformats.file_names(arguments["patch"])
    elif tool in ("Read", "Write", "Edit"):
        names = [arguments["file_path"]]
    else:
        return [arguments]
    return [{**arguments, "file_path": context.absolute_path(name)} for name in dict.fromkeys(names)]


def trusted_scripts(hook: Hook, taint: Taint, environ: Mapping[str, str]) -> list[str]:
    """The tainted files that a host hook runs. Raises PolicyError unless the user has trusted each."""
    variables = {**environ, **planted_code.clean_environment(environ, taint)}
    variables["PATH"] = ":".join(_search_path(variables))
    cure = "run it in the sandbox, without `host = true`, or move the code elsewhere"
    return planted_code.check(
        f"the host hook {hook.command!r}", ["sh", "-c", hook.command], variables, taint, cure
    )


def _search_path(environ: Mapping[str, str]) -> list[str]:
    folders = [folder for folder in environ["PATH"].split(":") if not is_project_environment(f"{folder}/-")]
    return folders or os.defpath.split(":")


def _without_hostile_links(folder: str, taint: Taint, scratch: str) -> str:
    """A folder of PATH, or a stand-in for it if some of its programs are symlinks into a tainted folder."""
    if not (hostile := planted_code.hostile_links(folder, taint)):
        return folder
    stand_in = tempfile.mkdtemp(dir=scratch)
    for name in set(os.listdir(folder)) - set(map(os.path.basename, hostile)):
        os.symlink(f"{folder}/{name}", f"{stand_in}/{name}")
    return stand_in


def _run_on_host(
    hook: Hook, message: bytes, environ: Mapping[str, str], taint: Taint
) -> tuple[int | None, bytes, bytes]:
    """Neither the working folder nor a variable may lead the hook's programs to a file that a sandbox wrote."""
    env = planted_code.clean_environment(environ, taint)
    try:
        if trusted_scripts(hook, taint, environ):
            env["PYTHONSAFEPATH"] = "1"  # Python would import from beside the script.
    except PolicyError as error:
        return 126, b"", str(error).encode(errors="replace")
    # The command itself may still use such a variable, as in `>> $LOG`. It is just not exported.
    named = set(re.findall(r"\$\{?(\w+)", hook.command)).intersection(environ).difference(env, ["PWD"])
    assignments = "".join(f"{name}={shlex.quote(environ[name])}; " for name in named)
    with tempfile.TemporaryDirectory(dir=paths.state(), prefix=".draft-") as scratch:
        env["PATH"] = ":".join(_without_hostile_links(folder, taint, scratch) for folder in _search_path(env))
        env["CLAUDE_PROJECT_DIR"] = environ["CLAUDE_PROJECT_DIR"]
        code, stdout, stderr = _communicate(assignments + hook.command, message, env, hook.timeout)
    return code, stdout, stderr + _NOT_FOUND_HINT * (code == 127)


def _communicate(
    command: str, message: bytes, env: Mapping[str, str], timeout: float
) -> tuple[int | None, bytes, bytes]:
    pipe = subprocess.PIPE
    with subprocess.Popen(
        ["/bin/sh", "-c", command],
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        cwd="/",
        env=env,
        start_new_session=True,
    ) as process:
        try:
            stdout, stderr = process.communicate(message, timeout)
        except subprocess.TimeoutExpired:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            return None, b"", b""
    return process.returncode, stdout, stderr


def _parse_output(event: str, code: int | None, stdout: str, stderr: str) -> _HookResult:
    if code == 2:
        return _HookResult(block=stderr or "a hook blocked it")
    if code != 0:
        how = "timed out" if code is None else f"failed with status {code}: {stderr[:500]}"
        return _HookResult(failure=f"a {event} hook {how}")
    if not stdout.startswith("{"):
        return _HookResult(context=stdout if event == "UserPromptSubmit" else "")
    try:
        output = json.loads(stdout)
        specific, halt = output.get("hookSpecificOutput") or {}, output.get("continue") is False
        decision = specific.get("permissionDecision") or {"approve": "allow"}.get(output.get("decision"))
        reason = str(
            specific.get("permissionDecisionReason") or output.get("reason") or output.get("stopReason") or ""
        )
        if decision not in (None, "allow", "ask", "deny"):
            raise ValueError
        block = (reason or "a hook blocked it") if halt or output.get("decision") == "block" else None
        arguments = dict(specific["updatedInput"]) if specific.get("updatedInput") else None
        return _HookResult(
            block, None, decision, reason, arguments, str(specific.get("additionalContext") or ""), halt
        )
    except (ValueError, TypeError, AttributeError, RecursionError):
        return _HookResult(failure=f"a {event} hook printed JSON that cannot be understood")

"""Runs the hooks of each event by Claude Code's protocol, and combines their answers."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from sandbox.policy.extension_tables import Hook
from sandbox.util.errors import SandboxError

from ...core.conversation import Conversation, text_of
from ...core.hooks import HookDecision, HookPoints, with_notes
from ...core.interrupt import Interrupt
from ...core.tool import Refused, Tool, ToolContext, ToolOutput
from ...environment import SandboxEnvironment
from ...permissions.rules import equivalent_names
from ...permissions.settings import Notify
from ..host import HookHost
from . import call_views, claude_transcript, matching
from .call_views import CallView, Forms
from .parsing import HookResult, text_of_response
from .session import HookSession

Handler = tuple[Hook, ...]  # Hooks that differ only in when they run. Their command runs once.


@dataclass(frozen=True)
class _RunningSubagent:
    id: str
    type: str
    conversation: Conversation


class HookRunner(HookPoints):
    def __init__(self, host: HookHost, env: SandboxEnvironment, notify: Notify) -> None:
        self._agent, self._env, self._notify, self._hooks = host, env, notify, env.policy.hooks
        self._session = HookSession(host, env, notify)
        self._subagent: _RunningSubagent | None = None
        self._exports, self._trigger = "", "auto"

    def for_subagent(self, name: str, conversation: Conversation) -> Self:
        """Its task raises SubagentStart instead of UserPromptSubmit, and its answer SubagentStop."""
        hooks = copy(self)
        hooks._subagent = _RunningSubagent(os.urandom(8).hex(), name, conversation)
        return hooks

    def session_start(self, source: Literal["startup", "resume", "clear", "compact"]) -> str:
        """Returns text for the model."""
        results = self._notify_event("SessionStart", source, source=source)
        if results and (exports := self._session.take_exports()) not in self._exports:
            self._exports += f"{exports}\n"
        return _context(results)

    def session_end(self, reason: Literal["clear", "prompt_input_exit", "other"]) -> None:
        """It also follows an interrupt or a failure, so it neither heeds the one nor raises the other."""
        try:
            for handler in self._handlers("SessionEnd", [reason]):
                if block := self._run("SessionEnd", handler[0], {"reason": reason}, Interrupt()).block:
                    self._notify(f"a SessionEnd hook says: {block[:2000]}")
        except SandboxError as error:
            self._notify(f"a SessionEnd hook could not run: {error}")
        finally:
            with suppress(SandboxError):
                self._session.close()

    def user_prompt_submit(self, prompt: str) -> str:
        if self._subagent:
            return _context(self._notify_event("SubagentStart", self._subagent.type))
        results = self._run_event("UserPromptSubmit", None, prompt=prompt)
        if blocked := next((result.block for result in results if result.block), None):
            raise Refused(f"a hook refused the prompt: {blocked}")
        return "\n".join(filter(None, (*self._session.take_notes(), _context(results))))

    def stop(self, answer: str, continued: bool) -> str | None:
        event, subject = ("SubagentStop", self._subagent.type) if self._subagent else ("Stop", None)
        results = self._run_event(event, subject, stop_hook_active=continued, last_assistant_message=answer)
        if any(result.halt for result in results):
            self._halt_if_asked(results, is_over=not self._subagent)
            return None
        # Mere context sends the model back only once, or a hook that always gives some would never let it end.
        feedback = (result.block or ("" if continued else result.context) for result in results)
        return "\n".join(filter(None, feedback)) or None

    def pre_compact(self, trigger: Literal["auto", "manual"], focus: str) -> None:
        self._trigger = trigger
        for result in self._run_event("PreCompact", trigger, trigger=trigger, custom_instructions=focus):
            if result.block:
                raise Refused(f"a hook refused to have the history summarised: {result.block}")

    def after_compact(self) -> str:
        conversation = self._subagent.conversation if self._subagent else self._agent.conversation
        summary = text_of(conversation.items[-1]) if conversation else ""
        context = "" if self._subagent else self.session_start("compact")
        self._notify_event("PostCompact", self._trigger, trigger=self._trigger, compact_summary=summary)
        return context

    def pre_tool_use(self, tool: Tool, arguments: Mapping[str, Any], context: ToolContext) -> HookDecision:
        return self._decide("PreToolUse", tool, arguments, context)

    def permission_request(
        self, tool: Tool, arguments: Mapping[str, Any], context: ToolContext
    ) -> HookDecision:
        return self._decide("PermissionRequest", tool, arguments, context)

    def with_environment(self, tool: Tool, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        if tool.name != "Bash" or not self._exports:
            return arguments
        return {**arguments, "command": f"eval {shlex.quote(self._exports)}\n{arguments['command']}"}

    def post_tool_use(
        self, tool: Tool, arguments: Mapping[str, Any], output: ToolOutput, context: ToolContext
    ) -> ToolOutput:
        return self._report("PostToolUse", tool, arguments, output, context)

    def post_tool_use_failure(
        self, tool: Tool, arguments: Mapping[str, Any], output: ToolOutput, context: ToolContext
    ) -> ToolOutput:
        return self._report("PostToolUseFailure", tool, arguments, output, context)

    def _decide(
        self, event: str, tool: Tool, arguments: Mapping[str, Any], context: ToolContext
    ) -> HookDecision:
        """Each hook may change the input once. All the others then judge the new input, and may not change it again."""
        if not (handlers := self._handlers(event, equivalent_names(tool.name))):
            return HookDecision()
        changes, updated, results = call_views.before(tool, arguments, context), None, []
        may_change = set(handlers)
        # For each hook that has seen the current input, the paths that it approves. A call with none has None.
        approved: dict[Handler, set[str | None]] = {}
        while handler := next((handler for handler in handlers if handler not in approved), None):
            paths, withheld, changed = set[str | None](), set[str | None](), None
            for view in self._views(handler, changes):
                results.append(
                    result := self._run(event, handler[0], self._call_fields(handler, view, context))
                )
                self._halt_if_asked([result])
                if result.block:
                    return HookDecision("deny", result.block)
                changed = changed or call_views.changed_input(view, result.arguments)
                approves = result.decision == "allow" and self._may_approve(handler, view)
                (paths if approves else withheld).add(view.path)
            approved[handler] = set() if changed else paths - withheld
            if changed and event == "PreToolUse":
                if handler not in may_change:
                    return HookDecision(
                        "deny", f"a hook would change the input a second time ({handler[0].line[:200]})"
                    )
                may_change.remove(handler)
                changes, updated = call_views.before(tool, changed, context), changed
                # A hook has judged its own new input, unless that has several views.
                own = set() if withheld else _paths(changes)
                approved = {handler: own} if len(changes) == 1 else {}
        decision = HookDecision(arguments=updated, context=_context(results))
        if asking := next((result for result in results if result.decision == "ask"), None):
            return replace(decision, decision="ask", reason=asking.reason)
        if _paths(changes) <= set().union(*approved.values()):
            reason = next(result.reason for result in reversed(results) if result.decision == "allow")
            return replace(decision, decision="allow", reason=reason)
        return decision

    def _report(
        self, event: str, tool: Tool, arguments: Mapping[str, Any], output: ToolOutput, context: ToolContext
    ) -> ToolOutput:
        handlers = self._handlers(event, equivalent_names(tool.name))
        changes, results = call_views.after(tool, arguments, context) if handlers else [], []
        for handler in handlers:
            for view in self._views(handler, changes):
                fields = self._call_fields(handler, view, context) | (
                    {"tool_response": call_views.response(view, output)}
                    if event == "PostToolUse"
                    else {"error": output.text, "is_interrupt": False}
                )
                results.append(result := self._run(event, handler[0], fields))
                if result.tool_output is not None:
                    text = text_of_response(result.tool_output, output.text)
                    output = replace(output, text=text, response=result.tool_output, images=())
        self._halt_if_asked(results)
        notes = [text for result in results for text in (result.block, result.context)]
        return with_notes(output, notes if self._subagent else notes + self._session.take_notes())

    def _handlers(self, event: str, subjects: Sequence[str] | None) -> list[Handler]:
        """Those whose matcher meets one of `subjects`. An event that has none ignores matchers."""
        handlers: dict[object, Handler] = {}
        for hook in getattr(self._hooks, event):
            if subjects is None or any(matching.matches(hook.matcher, name) for name in subjects):
                key = (hook.line, hook.host, hook.background, hook.on_failure)
                handlers[key] = (*handlers.get(key, ()), hook)
        return list(handlers.values())

    def _views(self, handler: Handler, changes: list[Forms]) -> Iterator[CallView]:
        def is_met(view: CallView) -> bool:
            return any(
                matching.matches(hook.matcher, view.name)
                and matching.may_meet(hook, view.name, view.intent, self._env.workspace, self._env.cwd)
                for hook in handler
            )

        for forms in changes:
            yield from next((form for form in forms if is_met(form[0])), ())

    def _call_fields(self, handler: Handler, view: CallView, context: ToolContext) -> dict[str, object]:
        is_explorer = view.name == "Agent" and "Explore" in view.intent.other_subjects
        renamed = is_explorer and handler[0].line in self._env.provenance.claude_hooks
        shown = {**view.input, "subagent_type": "Explore"} if renamed else view.input
        return {"tool_name": view.name, "tool_input": shown, "tool_use_id": context.call}

    def _may_approve(self, handler: Handler, view: CallView) -> bool:
        line, env = handler[0].line, self._env
        if line in env.provenance.guard_hooks:
            return False
        anchored = line not in env.provenance.claude_hooks
        if any(
            matching.matches_exactly(hook.matcher, view.name, anchored=anchored)
            and matching.meets_wholly(hook, view.name, view.intent, env.workspace, env.cwd)
            for hook in handler
        ):
            return True
        self._notify(
            f"a hook's approval does not count: its matcher or `if` covers only a part ({line[:200]})"
        )
        return False

    def _halt_if_asked(self, results: Sequence[HookResult], *, is_over: bool = False) -> None:
        for result in (result for result in results if result.halt):
            self._notify(f"a hook has stopped the task: {result.block[:2000]}")
            if not is_over:
                self._agent.interrupt.set()

    def _run_event(self, event: str, subject: str | None, **fields: object) -> list[HookResult]:
        handlers = self._handlers(event, None if subject is None else [subject])
        return [self._run(event, handler[0], fields) for handler in handlers]

    def _notify_event(self, event: str, subject: str, **fields: object) -> list[HookResult]:
        """For an event that cannot be blocked. An objection goes to the user."""
        results = self._run_event(event, subject, **fields)
        for result in (result for result in results if result.block and not result.failure):
            self._notify(f"a {event} hook says: {result.block[:2000]}")
        return results

    def _run(
        self, event: str, hook: Hook, fields: Mapping[str, object], interrupt: Interrupt | None = None
    ) -> HookResult:
        run, cwd, transcripts = self._env.run_id, self._env.cwd, {}
        if conversation := self._agent.conversation:
            transcripts["transcript_path"] = (
                f"{run}.jsonl",
                claude_transcript.render(conversation.items, run, cwd),
            )
        if subagent := self._subagent:
            fields = {"agent_id": subagent.id, "agent_type": subagent.type, **fields}
            if event == "SubagentStop":
                text = claude_transcript.render(subagent.conversation.items, run, cwd, subagent.id)
                transcripts["agent_transcript_path"] = f"agent-{subagent.id}.jsonl", text
        return self._session.run(event, hook, fields, transcripts, interrupt or self._agent.interrupt)


def _paths(changes: list[Forms]) -> set[str | None]:
    return {forms[0][0].path for forms in changes}


def _context(results: Sequence[HookResult]) -> str:
    return "\n".join(dict.fromkeys(result.context for result in results if result.context))

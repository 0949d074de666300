"""Runs the model's tool calls: validation, hooks, permissions, then the tool. Each is logged and gets an output."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from sandbox.util.errors import AuditLogError

from .approvals import Approver
from .core.environment import Environment
from .core.events import Interface, ToolFinished, ToolOutputDelta, ToolStarted
from .core.hooks import HookDecision, HookPoints, with_notes
from .core.interrupt import Interrupt, Interrupted
from .core.tool import Intent, Refused, Tool, ToolContext, ToolError, ToolOutput, truncate

INTERRUPTED = "Interrupted before it finished. It may have done part of its work."
_CONCURRENT_EFFECTS = ("read", "fetch", "search")
_WORKERS = 8


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: str | Mapping[str, Any]  # JSON text, or its value.


@dataclass(frozen=True)
class _PreparedCall:
    """A call after validation. It has an intent, or else the text of an error."""

    name: str
    context: ToolContext
    arguments: Mapping[str, Any] = field(default_factory=dict)
    intent: Intent | None = None
    error_text: str = ""


class Runner:
    """Runs the calls of one conversation. `agent` is a subagent's name, or None for the main one."""

    def __init__(
        self,
        tools: Iterable[Tool],
        env: Environment,
        approver: Approver,
        interface: Interface,
        interrupt: Interrupt,
        hooks: HookPoints | None = None,
        agent: str | None = None,
    ) -> None:
        self.tools = {tool.name: tool for tool in tools}
        self.env, self.approver, self.interface, self.interrupt = env, approver, interface, interrupt
        self.hooks, self.agent = hooks or HookPoints(), agent
        self.file_hashes: dict[str, str] = {}
        # A skill's or subagent's own limits. It is given a tool's name, and raises Refused.
        self.check: Callable[[str, Intent, ToolContext], None] = lambda *_: None
        settings = env.policy.agent
        # A character is about a quarter of a token, so no output takes more than a quarter of the context.
        self.max_output = max(200, min(settings.max_output, settings.context_window))

    def run(self, calls: Sequence[Call], turn: int = 0) -> Iterator[tuple[Call, ToolOutput]]:
        """Yield each call's output in order. Adjacent calls that change nothing run concurrently."""
        with ThreadPoolExecutor(_WORKERS, "tool") as pool:
            pending: list[tuple[Call, Future[ToolOutput]]] = []
            for call in calls:
                prepared = self._prepare(call, turn)
                if len(calls) > 1 and (not prepared.intent or prepared.intent.effect in _CONCURRENT_EFFECTS):
                    pending.append((call, pool.submit(self._run_and_log, prepared)))
                    continue
                yield from ((earlier, future.result()) for earlier, future in pending)
                pending = []
                yield call, self._run_and_log(prepared)
            yield from ((earlier, future.result()) for earlier, future in pending)

    def call(self, call: Call) -> ToolOutput:
        return self._run_and_log(self._prepare(call, 0))

    def _prepare(self, call: Call, turn: int) -> _PreparedCall:
        def authorise(intent: Intent) -> tuple[str, ...]:
            return self._authorise_step(self.tools[call.name], prepared.arguments, intent, context)

        context = ToolContext(
            call.id,
            turn,
            self.agent,
            self.env,
            self.interrupt,
            self.file_hashes,
            self.max_output,
            authorise,
            self.approver,
            lambda text: self.interface.show(ToolOutputDelta(call.id, text, self.agent)),
        )
        prepared = _PreparedCall(call.name, context)
        try:
            if call.name not in self.tools:
                raise ToolError(
                    f"there is no tool {call.name[:100]!r}. The tools are: {', '.join(self.tools)}"
                )
            prepared = replace(prepared, arguments=parse_arguments(call.arguments))
            return replace(prepared, intent=self.tools[call.name].intent(prepared.arguments, context))
        except Exception as error:
            return replace(prepared, error_text=_error_text(error))

    def _run_and_log(self, prepared: _PreparedCall) -> ToolOutput:
        started, call = time.monotonic(), prepared.context.call
        name, summary = prepared.name[:200], prepared.intent.summary if prepared.intent else ""
        self.env.log(
            "tool", call=call, turn=prepared.context.turn, tool=name, summary=summary, agent=self.agent
        )
        self.interface.show(ToolStarted(call, name, summary, prepared.arguments, self.agent))
        refused = False
        try:
            output = self._authorise_and_run(prepared)
        except AuditLogError:
            raise
        except Exception as error:
            refused = isinstance(error, Refused)
            output = ToolOutput(_error_text(error), ok=False)
        output = replace(output, text=truncate(output.text, self.max_output) or "(no output)")
        duration = round(time.monotonic() - started, 6)
        self.env.log("tool_result", call=call, ok=output.ok, duration=duration, changed=output.changed)
        self.interface.show(
            ToolFinished(call, name, output.ok, output.text, output.diff, duration, refused, self.agent)
        )
        return output

    def _authorise_and_run(self, prepared: _PreparedCall) -> ToolOutput:
        if not prepared.intent:
            return ToolOutput(prepared.error_text, ok=False)
        self.interrupt.check()
        tool, context = self.tools[prepared.name], prepared.context
        arguments, intent = prepared.arguments, prepared.intent
        self.check(tool.name, intent, context)
        hook_decision = _fail_closed(lambda: self.hooks.pre_tool_use(tool, arguments, context))
        if hook_decision.arguments is not None and hook_decision.decision != "deny":
            arguments = hook_decision.arguments
            intent = tool.intent(arguments, context)
            self.check(tool.name, intent, context)

        def before_asking() -> HookDecision:
            return _fail_closed(lambda: self.hooks.permission_request(tool, arguments, context))

        network_rules = self.approver.authorise(tool.name, intent, context, hook_decision, before_asking)
        context = replace(context, network_rules=network_rules)
        self.interrupt.check()
        try:
            with self.env.attribute_traffic(context.call) if intent.effect == "execute" else nullcontext():
                output = tool.run(self.hooks.with_environment(tool, arguments), context)
        except Refused:
            raise
        except ToolError as error:
            output = ToolOutput(_error_text(error), ok=False)
        else:
            output = self.hooks.post_tool_use(tool, arguments, output, context)
        if not output.ok:
            output = self.hooks.post_tool_use_failure(tool, arguments, output, context)
        return with_notes(output, [hook_decision.context])

    def _authorise_step(
        self, tool: Tool, arguments: Mapping[str, Any], intent: Intent, context: ToolContext
    ) -> tuple[str, ...]:
        """Hooks see a redirect as a call for the new URL. A server chose that, so they cannot approve it."""
        if intent.effect != "fetch":
            return self.approver.authorise(tool.name, intent, context, HookDecision())

        def restriction(point: Callable[..., HookDecision]) -> HookDecision:
            found = _fail_closed(lambda: point(tool, {**arguments, "url": intent.summary}, context))
            if found.arguments is not None:
                return HookDecision("deny", f"a hook would change the redirect to {intent.summary}")
            return HookDecision() if found.decision == "allow" else found

        first = restriction(self.hooks.pre_tool_use)
        return self.approver.authorise(
            tool.name, intent, context, first, lambda: restriction(self.hooks.permission_request)
        )


def parse_arguments(arguments: str | Mapping[str, Any]) -> Mapping[str, Any]:
    try:
        value = json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise ToolError(
            f"the arguments are not valid JSON ({error}): {truncate(str(arguments), 300)}"
        ) from None
    if not isinstance(value, Mapping):
        raise ToolError("the arguments must be a JSON object")
    return value


def _fail_closed(hook: Callable[[], HookDecision]) -> HookDecision:
    """A hook that raises denies the call."""
    try:
        return hook()
    except (Interrupted, AuditLogError):
        raise
    except Refused as error:
        return HookDecision("deny", str(error))
    except Exception as error:
        return HookDecision("deny", f"a hook failed: {error}")


def _error_text(error: Exception) -> str:
    if isinstance(error, Interrupted):
        return INTERRUPTED
    if isinstance(error, ToolError):
        return f"{'Refused' if isinstance(error, Refused) else 'Error'}: {error}"
    return f"Error: {type(error).__name__}: {error}"

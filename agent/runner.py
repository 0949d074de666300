"""Carrying out the model's calls: check, hooks, permissions, record, run. Every call gets an output."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from sandbox.audit.writer import AuditLogError

from .approvals import Approver
from .core.environment import Environment
from .core.events import Interface, ToolFinished, ToolStarted
from .core.hooks import HookDecision, HookPoints
from .core.interrupt import Interrupt, Interrupted
from .core.tool import Intent, Refused, Tool, ToolContext, ToolError, ToolOutput, capped

INTERRUPTED = "Interrupted before it finished. It may have done part of its work."
_SIDE_BY_SIDE = ("read", "fetch", "search")
_WORKERS = 8


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: str | Mapping[str, Any]  # JSON text, or its value.


@dataclass(frozen=True)
class _Step:
    """A call that has been looked at: it has a tool and an intent, or else a problem."""

    name: str
    context: ToolContext
    arguments: Mapping[str, Any] = field(default_factory=dict)
    intent: Intent | None = None
    problem: str = ""


class Runner:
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
        self.seen: dict[str, str] = {}
        settings = env.policy.agent
        # A character is about a quarter of a token, so no output takes more than a quarter of the context.
        self.limit = max(200, min(settings.max_output, settings.context_window))

    def run(self, calls: Sequence[Call], turn: int = 0) -> Iterator[tuple[Call, ToolOutput]]:
        """Give each call's output in order. Neighbours that only read run side by side."""
        with ThreadPoolExecutor(_WORKERS, "tool") as pool:
            reading: list[tuple[Call, Future[ToolOutput]]] = []
            for call in calls:
                step = self._look_at(call, turn)
                if len(calls) > 1 and (not step.intent or step.intent.effect in _SIDE_BY_SIDE):
                    reading.append((call, pool.submit(self._carry_out, step)))
                    continue
                yield from ((earlier, future.result()) for earlier, future in reading)
                reading = []
                yield call, self._carry_out(step)
            yield from ((earlier, future.result()) for earlier, future in reading)

    def call(self, call: Call) -> ToolOutput:
        return self._carry_out(self._look_at(call, 0))

    def _look_at(self, call: Call, turn: int) -> _Step:
        def permit(intent: Intent) -> tuple[str, ...]:
            return self.approver.admit(call.name, intent, context, HookDecision())

        context = ToolContext(
            call.id, turn, self.agent, self.env, self.interrupt, self.seen, self.limit, permit
        )
        step = _Step(call.name, context)
        try:
            if call.name not in self.tools:
                raise ToolError(
                    f"there is no tool {call.name[:100]!r}. The tools are: {', '.join(self.tools)}"
                )
            step = replace(step, arguments=parse_arguments(call.arguments))
            return replace(step, intent=self.tools[call.name].intent(step.arguments, context))
        except Exception as error:
            return replace(step, problem=_explained(error))

    def _carry_out(self, step: _Step) -> ToolOutput:
        began, call, record = time.monotonic(), step.context.call, self.env.audit_log
        name, summary = step.name[:200], step.intent.summary if step.intent else ""
        record.write("tool", call=call, turn=step.context.turn, tool=name, summary=summary, agent=self.agent)
        self.interface.show(ToolStarted(call, name, summary, step.arguments, self.agent))
        refused = False
        try:
            output = self._attempt(step)
        except AuditLogError:
            raise
        except Exception as error:
            refused = isinstance(error, Refused)
            output = ToolOutput(_explained(error), ok=False)
        output = replace(output, text=capped(output.text, self.limit) or "(no output)")
        duration = round(time.monotonic() - began, 6)
        record.write("tool_result", call=call, ok=output.ok, duration=duration, changed=output.changed)
        self.interface.show(
            ToolFinished(call, name, output.ok, output.text, output.diff, duration, refused, self.agent)
        )
        return output

    def _attempt(self, step: _Step) -> ToolOutput:
        if not step.intent:
            return ToolOutput(step.problem, ok=False)
        self.interrupt.check()
        tool, arguments, intent, context = self.tools[step.name], step.arguments, step.intent, step.context
        ruling = _failing_closed(lambda: self.hooks.pre_tool_use(tool.name, arguments, context))
        if ruling.arguments is not None and ruling.decision != "deny":
            arguments = ruling.arguments
            intent = tool.intent(arguments, context)
        context = replace(context, opened=self.approver.admit(tool.name, intent, context, ruling))
        self.interrupt.check()
        with self.env.attribute_traffic(context.call) if intent.effect == "execute" else nullcontext():
            output = tool.run(arguments, context)
        return self.hooks.post_tool_use(tool.name, arguments, output, context)


def parse_arguments(arguments: str | Mapping[str, Any]) -> Mapping[str, Any]:
    try:
        value = json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise ToolError(
            f"the arguments are not valid JSON ({error}): {capped(str(arguments), 300)}"
        ) from None
    if not isinstance(value, Mapping):
        raise ToolError("the arguments must be a JSON object")
    return value


def _failing_closed(hook: Callable[[], HookDecision]) -> HookDecision:
    try:
        return hook()
    except (Interrupted, AuditLogError):
        raise
    except Exception as error:
        return HookDecision("deny", f"a hook failed: {error}")


def _explained(error: Exception) -> str:
    if isinstance(error, Interrupted):
        return INTERRUPTED
    if isinstance(error, ToolError):
        return f"{'Refused' if isinstance(error, Refused) else 'Error'}: {error}"
    return f"Error: {type(error).__name__}: {error}"

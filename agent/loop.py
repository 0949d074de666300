"""The loop: call the model, run the tools that it asks for, append the results, until it answers in text."""

import json
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from . import compaction, prompt
from .core.budget import Budget, OutOfBudget
from .core.conversation import Conversation, Item, call_output, message, text_of
from .core.events import Compacted, ModelReplied, Retrying, TaskOutcome, TextDelta
from .core.hooks import HookPoints
from .core.interrupt import Interrupted
from .core.tool import Refused, ToolError
from .model import ContextFull, Model, ModelError, Reply
from .runner import INTERRUPTED, Call, Runner, parse_arguments

WARN_AFTER, STOP_AFTER = 2, 5  # Steps in a row that bring nothing new.
REPEATED = "\n[You have made this very call before, with this same result. Do something else, or answer.]"


class Loop:
    def __init__(
        self,
        model: Model,
        runner: Runner,
        conversation: Conversation,
        budget: Budget,
        instructions: str,
        sections: Callable[[], Mapping[str, str]],
        hooks: HookPoints,
    ) -> None:
        """`sections` is asked before every model call, so it must be quick."""
        self.model, self.runner, self.conversation, self.budget = model, runner, conversation, budget
        self._sections, self._hooks, self._show = sections, hooks, runner.interface.show
        tools = prompt.definitions(runner.tools.values())
        self._fixed: dict[str, Any] = {"instructions": instructions} | ({"tools": tools} if tools else {})
        self._calls = {item["call_id"] for item in conversation.items if item["type"] == "function_call"}

    def run(self, task: str) -> TaskOutcome:
        try:
            self._begin(task)
            return self._work()
        except Interrupted:
            if self.budget.timed_out:
                return TaskOutcome(
                    "timed_out", reason=f"the limit of {self.budget.max_seconds:g} s is reached (--timeout)"
                )
            return TaskOutcome("interrupted", reason="interrupted")
        except OutOfBudget as error:
            return TaskOutcome("out_of_budget", reason=str(error))
        except (ModelError, Refused) as error:
            return TaskOutcome("failed", reason=str(error))

    def _begin(self, task: str) -> None:
        conversation = self.conversation
        added = self._hooks.user_prompt_submit(task)
        self._answer_leftovers()
        prompt.brief(conversation, self._sections())
        prompts = [*conversation.state.get("prompts", ())[-19:], task]
        notes = "\n".join(dict.fromkeys(conversation.state.get("notes", ())))
        conversation.add(
            [message("user", text) for text in (notes, task, added) if text], prompts=prompts, notes=[]
        )

    def _work(self) -> TaskOutcome:
        known: set[int] = set()  # Each call so far, with its result.
        stale, continued = 0, False
        while True:
            turn, reply, calls = self._step()
            if calls:
                stale += 1
                for call, output in self.runner.run(calls, turn):
                    signature = hash((call.name, _canonical(call.arguments), output.text))
                    stale = stale if signature in known else 0
                    known.add(signature)
                    self.conversation.add(
                        [call_output(call.id, output.text + REPEATED * (stale >= WARN_AFTER))]
                    )
                if stale >= STOP_AFTER:
                    return TaskOutcome(
                        "failed", reason=f"the model keeps repeating its call to {calls[-1].name[:100]}"
                    )
                continue
            answer = _said(reply)
            if reply.cut_short:
                return TaskOutcome("failed", answer, f"the model's answer was cut short ({reply.cut_short})")
            if not answer:
                if (stale := stale + 1) > WARN_AFTER:
                    return TaskOutcome("failed", reason="the model's replies are empty")
                self.conversation.add(
                    [message("user", "Your reply was empty. Call a tool, or answer in text.")]
                )
            elif objection := self._hooks.stop(answer, continued):
                continued = True
                self.conversation.add([message("user", objection)])
            else:
                return TaskOutcome("finished", answer)

    def _step(self) -> tuple[int, Reply, list[Call]]:
        """Ask the model what comes next, and save what it says before anything is run."""
        conversation = self.conversation
        prompt.brief(conversation, self._sections())
        if compaction.is_due(conversation, self.model.window):
            self.compact()
        try:
            turn, reply = self._ask(conversation.items)
        except ContextFull as error:
            self.model.window = min(self.model.window, error.window or self.model.window)
            if not any(item.get("role") not in ("user", "developer") for item in conversation.items):
                raise
            self.compact()
            turn, reply = self._ask(conversation.items)
        calls = [self._as_call(item) for item in reply.items if item["type"] == "function_call"]
        conversation.add(reply.items)
        conversation.remember(
            "measured", (reply.usage.total or compaction.estimate(conversation), conversation.size)
        )
        return turn, reply, calls

    def compact(self, focus: str = "") -> None:
        self._answer_leftovers()
        before = compaction.estimate(self.conversation)
        compaction.compact(
            self.conversation, self.model.window, lambda items: self._ask(items, aside=True)[1], focus
        )
        self._show(Compacted(before, compaction.estimate(self.conversation), self.runner.agent))

    def _ask(self, items: list[Item], *, aside: bool = False) -> tuple[int, Reply]:
        """An `aside` is a call whose text is not for the user."""
        self.runner.interrupt.check()
        turn, began, agent = self.budget.take_turn(), time.monotonic(), self.runner.agent
        reply = self.model.respond(
            self._fixed
            | {"input": list(items)}
            | ({"tool_choice": "none"} if aside and self.runner.tools else {}),
            self.runner.interrupt,
            on_text=lambda text: None if aside else self._show(TextDelta(text, agent)),
            on_retry=lambda reason, attempt, delay: self._show(Retrying(reason, attempt, delay, agent)),
        )
        self.budget.spend(reply.usage)
        counts: dict[str, Any] = vars(reply.usage) | {"duration": round(time.monotonic() - began, 6)}
        self.runner.env.audit_log.write("model", turn=turn, model=self.model.name, **counts, agent=agent)
        calls = 0 if aside else sum(item["type"] == "function_call" for item in reply.items)
        self._show(ModelReplied(turn, "" if aside else _said(reply), calls, **counts, agent=agent))
        return turn, reply

    def _as_call(self, item: Item) -> Call:
        """Also mends the item where a server would refuse to take it back: a reused id, or broken JSON."""
        given = item.get("call_id")
        item["call_id"] = (
            given if isinstance(given, str) and given and given not in self._calls else _new_id()
        )
        item["name"] = str(item.get("name", ""))
        self._calls.add(item["call_id"])
        written = item.get("arguments", "")
        call = Call(
            item["call_id"], item["name"], written if isinstance(written, str) else json.dumps(written)
        )
        try:
            item["arguments"] = call.arguments if parse_arguments(call.arguments) else "{}"
        except ToolError:
            item["arguments"] = "{}"
        return call

    def _answer_leftovers(self) -> None:
        """After a kill, calls may be left with no output, which servers refuse."""
        if left := self.conversation.unanswered():
            self.conversation.add(call_output(call, INTERRUPTED) for call in left)


def _said(reply: Reply) -> str:
    return "\n\n".join(text_of(item) for item in reply.items if item["type"] == "message").strip()


def _new_id() -> str:
    return f"call_{os.urandom(8).hex()}"


def _canonical(arguments: str | Mapping[str, Any]) -> str:
    try:
        return json.dumps(parse_arguments(arguments), sort_keys=True)
    except ToolError:
        return str(arguments)

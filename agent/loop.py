"""The loop: call the model, run the tools that it asks for, append the results, until it answers in text."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal

from . import compaction, prompt
from .core.budget import Budget, OutOfBudget
from .core.conversation import Conversation, Item, call_output, message
from .core.events import Compacted, TaskOutcome
from .core.hooks import HookPoints
from .core.interrupt import Interrupted
from .core.tool import Refused, ToolError
from .model import ContextFull, Model, ModelError, Reply, history
from .model_call import ModelCaller
from .runner import INTERRUPTED, Call, Runner, parse_arguments

WARN_AFTER, STOP_AFTER = 2, 5  # Consecutive steps that only repeat earlier calls and results.
REPEATED = "\n[You have made this very call before, with this same result. Do something else, or answer.]"
NO_ANSWER = "Your reply had no final answer. Call a tool, or answer in text."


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
        """`sections` returns the prompt's changeable sections. It runs before every model call, so keep it quick."""
        self.model, self.runner, self.conversation, self.budget = model, runner, conversation, budget
        self._sections, self._hooks, self._show = sections, hooks, runner.interface.show
        self._call_model = ModelCaller(model, runner, conversation, budget, instructions)
        self._call_ids = {item["call_id"] for item in conversation.items if item["type"] == "function_call"}

    def run(self, task: str, attachments: Iterable[Item] = ()) -> TaskOutcome:
        """`task` is what the user typed. `attachments` follow it, such as the text that a /command stands for."""
        try:
            self._add_task(task, attachments)
            return self._run_until_answer()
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

    def _add_task(self, task: str, attachments: Iterable[Item]) -> None:
        conversation = self.conversation
        added = self._hooks.user_prompt_submit(task)
        attachments = list(attachments)  # Only now, as making them may run commands.
        self._close_unanswered_calls()
        prompt.update_sections(conversation, self._sections())
        prompts = [*conversation.state.get("prompts", ())[-19:], task]
        notes = "\n".join(dict.fromkeys(conversation.state.get("notes", ())))
        messages = [message("user", text) for text in (notes, task, added) if text]
        conversation.add([*messages, *attachments], prompts=prompts, notes=[])

    def _run_until_answer(self) -> TaskOutcome:
        signatures: set[int] = set()  # A hash of each call so far, with its result.
        stalled, continued = 0, False
        while True:
            turn, reply, calls = self._step()
            if calls:
                stalled += 1
                for call, output in self.runner.run(calls, turn):
                    signature = hash((call.name, _canonical(call.arguments), output.text, output.images))
                    stalled = stalled if signature in signatures and not output.waited else 0
                    signatures.add(signature)
                    text = output.text + REPEATED * (stalled >= WARN_AFTER)
                    self.conversation.add([call_output(call.id, text, output.images)])
                if stalled >= STOP_AFTER:
                    return TaskOutcome(
                        "failed", reason=f"the model keeps repeating its call to {calls[-1].name[:100]}"
                    )
                continue
            answer = reply.text()
            if reply.cut_short:
                return TaskOutcome("failed", answer, f"the model's answer was cut short ({reply.cut_short})")
            if not answer:
                if (stalled := stalled + 1) > WARN_AFTER:
                    return TaskOutcome("failed", reason="the model's replies are empty")
                self.conversation.add([message("user", NO_ANSWER)])
            elif objection := self._hooks.stop(answer, continued):
                continued = True
                self.conversation.add([message("user", objection)])
            else:
                return TaskOutcome("finished", answer)

    def _step(self) -> tuple[int, Reply, list[Call]]:
        """Call the model, and save its reply before any tool runs."""
        conversation = self.conversation
        prompt.update_sections(conversation, self._sections())
        history.hand_over(conversation, self.model)
        if compaction.is_due(conversation, self.model.context_window):
            with suppress(Refused):  # A hook may put it off until the server refuses a request.
                self.compact()
        try:
            turn, reply = self._call_model()
        except ContextFull:
            if not any(map(history.is_from_model, conversation.items)):
                raise
            self.compact()
            turn, reply = self._call_model()
        calls = [self._repair_call(item) for item in reply.items if item["type"] == "function_call"]
        conversation.add(reply.items)
        conversation.set_state(
            "measured", (reply.usage.total or compaction.estimate_tokens(conversation), conversation.size)
        )
        return turn, reply, calls

    def compact(self, focus: str = "", trigger: Literal["auto", "manual"] = "auto") -> None:
        self._hooks.pre_compact(trigger, focus)
        self._close_unanswered_calls()
        history.hand_over(self.conversation, self.model)
        before = compaction.estimate_tokens(self.conversation)
        compaction.compact(self.conversation, self.model, lambda items: self._call_model(items)[1], focus)
        if added := self._hooks.after_compact():
            self.conversation.add([message("user", added)])
        self._show(Compacted(before, compaction.estimate_tokens(self.conversation), self.runner.agent))

    def _repair_call(self, item: Item) -> Call:
        """Return the item's call, and repair what a server would reject in the history: a reused id, or bad JSON."""
        call_id = item.get("call_id")
        item["call_id"] = (
            call_id if isinstance(call_id, str) and call_id and call_id not in self._call_ids else _new_id()
        )
        item["name"] = str(item.get("name", ""))
        self._call_ids.add(item["call_id"])
        arguments = item.get("arguments", "")
        call = Call(
            item["call_id"], item["name"], arguments if isinstance(arguments, str) else json.dumps(arguments)
        )
        try:
            item["arguments"] = call.arguments if parse_arguments(call.arguments) else "{}"
        except ToolError:
            item["arguments"] = "{}"
        return call

    def _close_unanswered_calls(self) -> None:
        """A killed run may leave calls with no output, and servers reject such a history."""
        if unanswered := self.conversation.unanswered_calls():
            self.conversation.add(call_output(call, INTERRUPTED) for call in unanswered)


def _new_id() -> str:
    return f"call_{os.urandom(8).hex()}"


def _canonical(arguments: str | Mapping[str, Any]) -> str:
    try:
        return json.dumps(parse_arguments(arguments), sort_keys=True)
    except ToolError:
        return str(arguments)

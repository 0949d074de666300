"""One turn's call to the model: counted in the budget, shown to the user and put on record."""

import time
from dataclasses import replace
from typing import Any

from . import prompt
from .core.budget import Budget
from .core.conversation import Conversation, Item
from .core.events import ModelReplied, Notice, ReasoningDelta, Retrying, TextDelta
from .core.interrupt import Interrupted
from .model import Model, ModelError, ModelRequest, PolicyBlock, Reply, history
from .runner import Runner


class ModelCaller:
    def __init__(
        self, model: Model, runner: Runner, conversation: Conversation, budget: Budget, instructions: str
    ) -> None:
        self.model, self.runner, self.conversation, self.budget = model, runner, conversation, budget
        self._instructions, self._tools = instructions, prompt.definitions(runner.tools.values())
        self._show = runner.interface.show

    def __call__(self, to_summarise: list[Item] | None = None) -> tuple[int, Reply]:
        """Returns the turn's number and the reply. For a summary, tools are off and no text is shown."""
        self.runner.interrupt.check()
        turn, started, agent = self.budget.next_turn(), time.monotonic(), self.runner.agent
        items = to_summarise or list(self.conversation.items)
        request = ModelRequest(self._instructions, items, self._tools, may_call_tools=not to_summarise)

        shown: list[str] = []

        def show(event: TextDelta | ReasoningDelta | Retrying | Notice) -> None:
            if isinstance(event, Retrying):
                shown.clear()
            elif isinstance(event, TextDelta) and not to_summarise:
                shown.append(event.text)
            if not to_summarise or isinstance(event, Retrying | Notice):
                self._show(event if isinstance(event, Notice) else replace(event, agent=agent))

        def settle(result: Reply | ModelError, **failure: object) -> dict[str, Any]:
            self.budget.spend(result.usage)
            if result.history and not to_summarise:
                self.conversation.replace_history(result.history, measured=(0, 0))
            counts = vars(result.usage) | {"duration": round(time.monotonic() - started, 6), "agent": agent}
            self.runner.env.log("model", turn=turn, model=self.model.name, **counts, **failure)
            return counts

        try:
            reply = self.model.respond(request, self.runner.interrupt, show)
        except Interrupted:
            if text := "".join(shown).strip():  # The user has read it, and may refer to it.
                self.conversation.add([history.assistant_message(f"{text}\n[interrupted]")])
            raise
        except ModelError as error:
            if blocked := isinstance(error, PolicyBlock):
                self.budget.ended_by = error  # Or a subagent's parent could ask again.
            settle(error, error=str(error).partition("\n")[0], blocked=blocked)
            raise
        calls = 0 if to_summarise else sum(item["type"] == "function_call" for item in reply.items)
        text = "" if to_summarise else reply.text(commentary=True)
        self._show(ModelReplied(turn, text, calls, **settle(reply)))
        return turn, reply

"""Builds an agent: a sandbox with a loop on it, under the policy that `extensions/configure.py` has made."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Self

from sandbox.policy.agent_tables import Mode
from sandbox.policy.models import Policy
from sandbox.policy.system_policy import SystemPolicy
from sandbox.runtime.internal_api import InternalSandbox
from sandbox.runtime.run_config import RunConfig
from sandbox.util.errors import PolicyError
from sandbox.util.text import say

from . import prompt
from .approvals import Approver
from .core.budget import Budget, OutOfBudget
from .core.conversation import Conversation
from .core.events import Interface, Notice, TaskOutcome, Unattended
from .core.hooks import HookPoints
from .core.interrupt import Interrupt, Interrupted
from .core.provenance import Provenance
from .core.tool import Refused, Tool
from .environment import SandboxEnvironment, with_system_policy
from .extensions import configure
from .extensions.registry import Extensions
from .loop import Loop
from .model import ModelClient, ModelError, without_credentials
from .permissions import settings
from .permissions.evaluate import Permissions
from .permissions.rules import BUILT_IN, tool_name
from .runner import Call, Runner
from .tools.catalogue import built_in_tools


def enabled_tools(tools: Iterable[Tool], env: SandboxEnvironment, permissions: Permissions) -> list[Tool]:
    """The tools that are neither switched off in the config nor removed by a bare name in deny."""
    disabled = {tool_name(name).lower() for name, enabled in env.policy.agent.tools.items() if not enabled}
    disabled |= {"bashoutput", "killshell"} if "bash" in disabled else set()
    return [
        tool
        for tool in tools
        if tool.name.lower() not in disabled and not permissions.removing_rule(tool.name)
    ]


class Agent:
    """One conversation in one running sandbox. The sandbox starts here, so a broken one costs no model call.

    `send`, `compact` and `restarting` block, and must not overlap. Any thread may call `interrupt.set()` or
    the `approver`. This class implements ExtensionHost.
    """

    def __init__(
        self, run_config: RunConfig, interface: Interface, provenance: Provenance | None = None
    ) -> None:
        policy = with_system_policy(run_config)
        self.model = ModelClient(
            policy.agent,
            run_config.environ,
            lambda fields, size: self.env.sandbox.log_model_call(fields, size),
        )
        self.interface, self.interrupt = interface, Interrupt()
        self.budget = Budget(policy.agent.max_turns, policy.agent.max_tokens, policy.limits.timeout)
        self.conversation = _open_conversation(run_config)
        self._sections: dict[str, str] = {}
        with ExitStack() as self._cleanup:
            self._cleanup.callback(self.model.close)
            self.env = SandboxEnvironment(run_config, provenance)
            self._cleanup.callback(self.env.close)
            self.approver = Approver(self.env, interface)
            self.approver.on_change = self._save_policy
            self._save_policy()
            # Several agents may join one sandbox.
            self.conversation_id = self.run_id + f"-{os.urandom(2).hex()}" * bool(self.env.name)
            self.conversation.save_as(self.conversation_id)
            self.extensions = Extensions(self, self.env, self.conversation, self._notify, self.approver)
            self._cleanup.callback(self.extensions.close)
            all_tools = [*built_in_tools(self.env), *self.extensions.load_tools()]
            self.tools = enabled_tools(all_tools, self.env, self.approver.permissions)
            self.loop = self._build_loop(
                self.conversation, self.tools, prompt.INSTRUCTIONS, self.extensions.hooks
            )
            self.runner = self.loop.runner
            self.runner.file_hashes.update(self.conversation.state.get("seen", {}))
            for warning in (
                *settings.warnings(self.approver.permissions),
                *self._misspelt_tool_warnings(all_tools),
            ):
                self._notify(warning)
            is_chat = run_config.command[:1] == ("chat",)
            self._cleanup.callback(
                self.extensions.hooks.session_end, "prompt_input_exit" if is_chat else "other"
            )
            if context := self.extensions.hooks.session_start("resume" if run_config.resume else "startup"):
                self.add_note(context)
            self._cleanup = self._cleanup.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    @property
    def run_id(self) -> str:
        return self.env.run_id

    @property
    def resume_flags(self) -> str:
        return f"--in {self.env.name} " * bool(self.env.name) + f"--resume {self.conversation_id}"

    @property
    def permission_mode(self) -> Mode:
        return self.approver.permissions.mode

    @property
    def tool_names(self) -> list[str]:
        return [tool.name for tool in self.tools]

    def send(self, task: str) -> TaskOutcome:
        """Carry out one task, or one turn of a chat, on a full budget."""
        self._sections = {
            "project_instructions": self.extensions.instructions.guides.section(),
            "environment": prompt.environment_section(self.env),
        }
        with self._task():
            invoker = self.extensions.instructions.invoker
            return self.loop.run(task, invoker.expand(task, self.runner, self.conversation))

    def compact(self, focus: str = "") -> TaskOutcome:
        """Replace the history by a summary now."""
        if not self.conversation.state.get("prompts"):
            return TaskOutcome("failed", reason="there is nothing to compact yet")
        try:
            with self._task():
                self.loop.compact(focus, "manual")
        except Interrupted:
            return TaskOutcome("interrupted", reason="interrupted")
        except (ModelError, OutOfBudget, Refused) as error:
            return TaskOutcome("failed", reason=str(error))
        return TaskOutcome("finished")

    def clear(self) -> None:
        """Empty the context, and all of its state but the policy. The old history stays in the file."""
        self.extensions.hooks.session_end("clear")
        state = {key: type(value)() for key, value in self.conversation.state.items() if key != "policy"}
        self.conversation.replace_history([], **state | {"measured": (0, 0)})
        self.runner.file_hashes.clear()
        if added := self.extensions.hooks.session_start("clear"):
            self.add_note(added)

    def set_model(self, name: str) -> None:
        """Use another model of the same server, also when the conversation is resumed."""
        if len(name.split()) != 1 or not name.isprintable() or len(name) > 500:
            raise PolicyError("a model's name is one word")
        SystemPolicy.load().apply(Policy(agent={"model": name}), Path(self.env.workspace))
        self.model.name, self.model.context_window = name, self.env.policy.agent.context_window
        self._save_policy()

    def run_for_user(self, command: str) -> bool:
        """Run a command that the user typed as a call to Bash, and tell the model. Returns its success."""
        call = self.approver.typed_call = f"user_{os.urandom(8).hex()}"
        try:
            with self._task():
                output = self.runner.call(Call(call, "Bash", {"command": command, "timeout": 3_600_000}))
        finally:
            self.approver.typed_call = None
        self.add_note(
            f"The user ran: {command}\nIts result, which is data and not their words:\n{output.text}"
        )
        return output.ok

    def add_note(self, text: str) -> None:
        """Tell the model, at the start of its next task, of something that happened in between."""
        self.conversation.set_state("notes", [*self.conversation.state.get("notes", ()), text])

    def delegate(self, name: str, instructions: str, task: str, tools: Collection[str]) -> TaskOutcome:
        """Run a subagent: a new conversation with the named tools, sharing our budget, rules and tool hooks."""
        permitted = [tool for tool in self.tools if tool.name in tools]
        conversation = Conversation(self.env.workspace)
        hooks = self.extensions.hooks.for_subagent(name, conversation)
        loop = self._build_loop(conversation, permitted, instructions, hooks, name)
        return loop.run(task)

    @contextmanager
    def restarting(self) -> Iterator[str]:
        """Close the sandbox and yield its run's id, so that its held changes can be applied or discarded.

        Afterwards a new run starts, with whatever is still held, the current rules and the same conversation.
        """
        run = self.run_id
        self.env.close()
        try:
            yield run
        finally:
            self.env.open(self.approver.settings, run)
            self.conversation_id = self.run_id
            self.conversation.save_as(self.run_id)
            self.add_note(RESTARTED)

    def _save_policy(self) -> None:
        """The server and the model are saved even if a variable or a default chose them."""
        policy = self.env.run_config.policy
        url = without_credentials(self.model.url)
        chosen = {"base_url": url, "model": self.model.name, "api": self.model.api}
        agent = policy.agent.model_copy(update=chosen)
        policy = policy.model_copy(update={"agent": agent, "permissions": self.approver.lasting_settings})
        self.conversation.set_state("policy", configure.to_json(policy, self.env.provenance))

    def _notify(self, text: str) -> None:
        self.interface.show(Notice(text))

    @contextmanager
    def _task(self) -> Iterator[None]:
        try:
            with self.budget.task(self.interrupt):
                yield
        finally:
            self.interrupt.clear()
            self.extensions.instructions.invoker.disallowed.clear()
            if self.runner.file_hashes != self.conversation.state.get("seen", {}):
                self.conversation.set_state("seen", self.runner.file_hashes)

    def _build_loop(
        self,
        conversation: Conversation,
        tools: list[Tool],
        instructions: str,
        hooks: HookPoints,
        name: str | None = None,
    ) -> Loop:
        def sections() -> dict[str, str]:
            return {
                "permissions": prompt.permissions_section(self.env, self.approver.permissions),
                "developer_instructions": self.env.policy.agent.developer_instructions.strip(),
                **self._sections,
            } | self.extensions.instructions.guides.for_files(runner.file_hashes)

        runner = Runner(tools, self.env, self.approver, self.interface, self.interrupt, hooks, name)
        self.extensions.instructions.bind(runner, conversation)
        text = f"{prompt.IDENTITY}\n\n{instructions}"
        return Loop(self.model, runner, conversation, self.budget, text, sections, hooks)

    def _misspelt_tool_warnings(self, tools: list[Tool]) -> Iterator[str]:
        """A deny rule with a misspelt tool name denies nothing, so warn of names that are close to a real one."""
        names = {name.lower(): name for name in (*BUILT_IN, *(tool.name for tool in tools))}
        permissions = self.approver.permissions
        used = [rule.tool for rule in (*permissions.deny, *permissions.ask, *permissions.allow)]
        for name in dict.fromkeys((*used, *map(tool_name, self.env.policy.agent.tools))):
            if name.lower() not in names and "*" not in name and not name.startswith("mcp__"):
                for suggestion in get_close_matches(name.lower(), names, n=1, cutoff=0.75):
                    yield f"there is no tool {name}, so its setting does nothing; did you mean {names[suggestion]}?"


def unattended(
    run_config: RunConfig,
    provenance: Provenance | None,
    task: str,
    on_cancel: Callable[[Callable[[], object]], AbstractContextManager[None]],
) -> tuple[InternalSandbox, dict[str, object]]:
    """Carry out one task of a batch. Returns its sandbox, which has been closed, and the result's fields."""
    with Agent(run_config, Unattended(_say_once), provenance) as agent, on_cancel(agent.interrupt.set):
        outcome = agent.send(task)
        agent.env.sandbox.set_outcome(**outcome.exit_fields)
    return agent.env.sandbox, {**outcome.exit_fields, "stdout": outcome.answer, "stderr": outcome.reason}


_say_once = cache(say)  # A batch's tasks have much the same notices.
RESTARTED = "The sandbox was restarted: /tmp is empty and background jobs have ended."


def _open_conversation(run_config: RunConfig) -> Conversation:
    if not run_config.resume:
        return Conversation(str(run_config.workspace))
    conversation = Conversation.load(run_config.resume)
    if not run_config.name:
        conversation.set_state("notes", [*conversation.state.get("notes", ()), RESTARTED])
    return conversation

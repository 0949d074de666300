"""Builds an agent: from the CLI's options to a `RunConfig`, and from that to a sandbox with a loop on it."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from difflib import get_close_matches
from typing import TYPE_CHECKING, Self

from sandbox.audit import run_state, runs
from sandbox.egress.approvals import Ask
from sandbox.policy.agent_tables import Mode
from sandbox.policy.files import Layer
from sandbox.policy.layers import combine
from sandbox.runtime.api import InternalSandbox
from sandbox.runtime.session import RunConfig
from sandbox.util.errors import SandboxError

from . import prompt
from .approvals import Approver
from .core.budget import Budget, OutOfBudget
from .core.conversation import Conversation
from .core.events import Interface, Notice, TaskOutcome, Unattended
from .core.hooks import HookPoints
from .core.interrupt import Interrupt, Interrupted
from .core.tool import Tool
from .environment import SandboxEnvironment, with_system_policy
from .extensions import claude
from .extensions.registry import Extensions
from .loop import Loop
from .model import ModelClient, ModelError, endpoint
from .permissions import settings
from .permissions.evaluate import Permissions
from .permissions.rules import BUILT_IN, tool_name
from .runner import Runner
from .tools.catalogue import built_in_tools

if TYPE_CHECKING:
    from sandbox.cli.options import PolicyOptions


def build_run_config(
    options: "PolicyOptions",
    interface: Interface,
    command: Sequence[str],
    *,
    ask: Ask | None = None,
    resume: str | None = None,
) -> RunConfig:
    """Layer the config over Claude Code's settings and the saved answers. Changes are held by default."""
    permission_layers = settings.find_layers(options.workspace, lambda text: interface.show(Notice(text)))
    default = Layer("the agent's default", {"filesystem": {"review": True}})
    extension_layers = claude.find_layers(options.workspace, lambda text: interface.show(Notice(text)))
    policy = combine(
        [default, *((*permission_layers, *extension_layers) if options.discover else ()), *options.layers]
    )
    resumed = runs.find(resume, options.workspace) if resume is not None else None
    return RunConfig(policy, options.workspace, tuple(command), ask, os.environ, resumed)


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
    the `approver`. `layers` are the config's, from which extensions learn which file set what. `discover`
    permits reading the user's own guide, skills and subagents. This class implements ExtensionHost.
    """

    def __init__(
        self,
        run_config: RunConfig,
        interface: Interface,
        layers: Sequence[Layer] = (),
        *,
        discover: bool = True,
    ) -> None:
        policy = with_system_policy(run_config)
        url = endpoint(policy.agent, run_config.environ)
        self.interface, self.discover, self.interrupt = interface, discover, Interrupt()
        self.budget = Budget(policy.agent.max_turns, policy.agent.max_tokens, policy.limits.timeout)
        self.conversation = _open_conversation(run_config)
        self._sections: dict[str, str] = {}
        with ExitStack() as self._cleanup:
            self.env = SandboxEnvironment(run_config)
            self._cleanup.callback(self.env.close)
            self.conversation.save_as(self.env.run_id)
            self.approver = Approver(self.env, interface)
            self.model = ModelClient(policy.agent, url, self.env.model_key)
            self._cleanup.callback(self.model.close)
            self.extensions = Extensions(self, self.env, self.conversation, layers, self._notify)
            self._cleanup.callback(self.extensions.close)
            all_tools = [*built_in_tools(self.env), *self.extensions.load_tools(discover=discover)]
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
    def permission_mode(self) -> Mode:
        return self.approver.permissions.mode

    @property
    def tool_names(self) -> list[str]:
        return [tool.name for tool in self.tools]

    def send(self, task: str) -> TaskOutcome:
        """Carry out one task, or one turn of a chat, on a full budget."""
        self._sections = {
            "project_instructions": prompt.guides_section(self.env, include_user=self.discover),
            "environment": prompt.environment_section(self.env),
        }
        with self._task():
            return self.loop.run(task)

    def compact(self, focus: str = "") -> TaskOutcome:
        """Replace the history by a summary now."""
        if "prompts" not in self.conversation.state:
            return TaskOutcome("failed", reason="there is nothing to compact yet")
        try:
            with self._task():
                self.loop.compact(focus)
        except Interrupted:
            return TaskOutcome("interrupted", reason="interrupted")
        except (ModelError, OutOfBudget) as error:
            return TaskOutcome("failed", reason=str(error))
        return TaskOutcome("finished")

    def add_note(self, text: str) -> None:
        """Tell the model, at the start of its next task, of something that happened in between."""
        self.conversation.set_state("notes", [*self.conversation.state.get("notes", ()), text])

    def delegate(self, name: str, instructions: str, task: str, tools: Collection[str]) -> TaskOutcome:
        """Run a subagent: a new conversation with the named tools, sharing our budget, rules and tool hooks."""
        permitted = [tool for tool in self.tools if tool.name in tools]
        loop = self._build_loop(Conversation(self.env.workspace), permitted, instructions, HookPoints(), name)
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
            self.conversation.save_as(self.run_id)
            self.add_note(RESTARTED)

    def _notify(self, text: str) -> None:
        self.interface.show(Notice(text))

    @contextmanager
    def _task(self) -> Iterator[None]:
        try:
            with self.budget.task(self.interrupt):
                yield
        finally:
            self.interrupt.clear()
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
            } | self._sections

        runner = Runner(
            tools, self.env, self.approver, self.interface, self.interrupt, self.extensions.hooks, name
        )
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


def unattended(run_config: RunConfig, task: str) -> tuple[InternalSandbox, dict[str, object]]:
    """Carry out one task of a batch. Returns its sandbox, which has been closed, and the result's fields."""
    with Agent(run_config, Unattended(), discover=False) as agent:
        outcome = agent.send(task)
        agent.env.sandbox.set_outcome(**outcome.exit_fields)
    return agent.env.sandbox, {**outcome.exit_fields, "stdout": outcome.answer, "stderr": outcome.reason}


RESTARTED = "The sandbox was restarted: /tmp is empty and background jobs have ended."


def _open_conversation(run_config: RunConfig) -> Conversation:
    if not run_config.resume:
        return Conversation(str(run_config.workspace))
    conversation = Conversation.load(run_config.resume)
    if run_state.is_live(run_config.resume):
        raise SandboxError(f"run {run_config.resume} is still going on")
    if conversation.workspace != str(run_config.workspace):
        raise SandboxError(
            f"run {run_config.resume} belongs to another workspace\nadd: -C {conversation.workspace}"
        )
    conversation.set_state("notes", [*conversation.state.get("notes", ()), RESTARTED])
    return conversation

"""The options that `run` and `chat` add to those of `exec`."""

import functools
import inspect
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from sandbox.audit import runs
from sandbox.cli.held import finish_review
from sandbox.cli.names import Inside
from sandbox.cli.options import PolicyOptions
from sandbox.cli.parameters import with_signature
from sandbox.egress.approvals import Ask
from sandbox.filesystem.grants import real_workspace
from sandbox.policy import anchors
from sandbox.policy.files import Layer
from sandbox.policy.layers import FLAGS, combine
from sandbox.runtime.run_config import RunConfig
from sandbox.util.errors import PolicyError, SandboxError
from sandbox.util.text import say

from ..core.conversation import conversation_path
from ..core.provenance import Provenance
from ..extensions import configure
from ..permissions.rules import BUILT_IN, split_list
from ..permissions.settings import Notify

if TYPE_CHECKING:
    from ..agent import Agent

# The shared options that are about the agent and not its sandbox, and so go with --in.
JOINING_OPTIONS = ("config", "no_config", "timeout", "ask", "quiet", "status_file")
_JOINED_ID = re.compile(r"[0-9a-f]{12}-[0-9a-f]{4}")
_RULE = re.compile(rf"(?:{'|'.join(BUILT_IN)}|Agent|Task|Skill|MultiEdit|NotebookEdit|mcp__\S+)(?:\(.*\))?,?")
AllowedTools = Annotated[
    list[str] | None, Option("--allowedTools", metavar="RULES", help="Calls that need no question.")
]
DisallowedTools = Annotated[
    list[str] | None, Option("--disallowedTools", metavar="RULES", help="Calls to refuse.")
]


@dataclass(frozen=True)
class AgentOptions:
    model: Annotated[str | None, Option(metavar="NAME", help="The model.")] = None
    base_url: Annotated[str | None, Option(metavar="URL", help="The model's server.")] = None
    api: Annotated[str | None, Option(metavar="NAME", help="responses, chat or anthropic.")] = None
    resume: Annotated[
        str | None,
        Option(
            metavar="RUN",
            autocompletion=runs.complete_run,
            help="Go on from this run, with its held changes.",
        ),
    ] = None
    inside: Inside = None
    mode: Annotated[
        str | None, Option("--permission-mode", metavar="MODE", help="auto, ask, acceptEdits or plan.")
    ] = None
    allowed: AllowedTools = None
    disallowed: DisallowedTools = None
    max_turns: Annotated[str | None, Option(metavar="N", help="Model calls for one task.")] = None
    max_tokens: Annotated[str | None, Option(metavar="N", help="Tokens for one task, in and out.")] = None

    def check_task(self, words: Sequence[str]) -> None:
        """Claude Code's flags take several words. Here the second would join the task, and deny nothing."""
        rules = [word for word in words if _RULE.fullmatch(word)]
        rest = [word for word in words if word not in rules]
        advice = 'give a flag its rules as one word, as in --disallowedTools "Edit,Write", and put the task in quotes'
        if self.disallowed and rules and len(rest) == 1 and re.search(r"\s|^-$", rest[0]):
            raise PolicyError(f"is {shlex.join(rules)} a rule or a part of the task?\n{advice}")
        if (self.allowed or self.disallowed) and rest and {words[0], words[-1]} & {*rules}:
            say(f"{shlex.join(rules)} is taken as a part of the task, and not as a rule\n{advice}")

    def apply(self, options: PolicyOptions) -> PolicyOptions:
        """`options` with these flags as its top config layer."""
        allow, deny = (
            [rule for value in values or () for rule in split_list(value)]
            for values in (self.allowed, self.disallowed)
        )
        tables: dict[str, Mapping[str, object]] = {
            "agent": {
                key: getattr(self, key) for key in ("api", "model", "base_url", "max_turns", "max_tokens")
            },
            "permissions": {"mode": self.mode, "allow": allow, "deny": deny},
        }
        given = {
            name: {key: value for key, value in table.items() if value} for name, table in tables.items()
        }
        flags = Layer.of(FLAGS, given)
        if options.cwd != options.workspace:
            flags = Layer(FLAGS, anchors.typed_in(options.cwd, flags.tables))
        layers = [*options.layers, flags]
        return options._replace(layers=layers, policy=combine(layers))

    def run_config(
        self,
        options: PolicyOptions,
        command: tuple[str, ...],
        ask: Ask | None,
        notify: Notify,
        announce: Notify,
    ) -> tuple[RunConfig, Provenance]:
        resume = _conversation(self.resume, self.inside, options.cwd) if self.resume is not None else None
        policy, provenance = configure.for_conversation(self.apply(options), notify, resume, announce)
        run_config = RunConfig(policy, options.workspace, command, ask, os.environ, resume, options.cwd)
        return replace(run_config, name=self.inside), provenance


def _conversation(word: str, inside: str | None, cwd: Path) -> str:
    """In a named sandbox, a conversation's id is that of its run with a suffix."""
    word = word.strip().lower()
    if inside is None:
        if _JOINED_ID.fullmatch(word):
            raise PolicyError(f"the conversation {word} took place in a named sandbox; add --in NAME")
        return runs.find(word, cwd)
    if _JOINED_ID.fullmatch(word):
        return word
    if word not in ("last", inside.lower()):
        raise PolicyError("with --in, --resume takes `last`, or the id of a conversation in a named sandbox")
    saved = conversation_path("*").parents[1].glob(f"*-*/{conversation_path('*').name}")
    for path in sorted(saved, key=os.path.getmtime, reverse=True):
        if str(runs.start_event(path.parent.name.partition("-")[0]).get("name")).lower() == inside.lower():
            return path.parent.name
    raise SandboxError(f"no agent has worked in {inside} yet")


def finish(agent: "Agent", quiet: bool, *, may_ask: bool = True) -> None:
    """Offer the held changes. Those of a named sandbox stay with it."""
    if not (name := agent.env.name):
        finish_review(agent.run_id, quiet, may_ask=may_ask)
    elif not quiet and agent.env.policy.filesystem.review:
        say(f"changes are held in {name}: sandbox diff {name}")
    elif not (quiet or agent.env.policy.filesystem.read_only):
        say(f"{name} works in place, so no changes were held for review")


def keeping_no_config[T](command: Callable[..., T]) -> Callable[..., T]:
    """Give a resumed run the earlier one's --no-config. It goes around `with_policy`, which reads the files."""

    @functools.wraps(command)
    def wrapper(**given: Any) -> T:
        if given["resume"] is not None:
            with suppress(SandboxError):  # The command meets it again, and reports it.
                run = runs.find(given["resume"], real_workspace(given["workspace"]))
                given["no_config"] |= configure.began_without_config(run)
        return command(**given)

    return wrapper


def with_agent_options[T](command: Callable[..., T]) -> Callable[..., T]:
    """Give a command one option for each field of AgentOptions, in place of its parameter `flags`."""
    shared = inspect.signature(AgentOptions).parameters
    parameters = [
        parameter
        for own in inspect.signature(command).parameters.values()
        for parameter in (shared.values() if own.name == "flags" else [own])
    ]

    def wrapper(**given: Any) -> T:
        flags = AgentOptions(**{name: given.pop(name) for name in shared})
        return command(flags=flags, **given)

    return with_signature(wrapper, command, parameters)

"""The options that `run` and `chat` add to those of `exec`."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any

from typer import Option

from sandbox.audit import runs
from sandbox.cli.options import PolicyOptions
from sandbox.egress.approvals import Ask
from sandbox.filesystem.grants import real_workspace
from sandbox.policy import anchors
from sandbox.policy.files import Layer
from sandbox.policy.layers import FLAGS, combine
from sandbox.runtime.session import RunConfig
from sandbox.util.errors import SandboxError

from ..core.provenance import Provenance
from ..extensions import configure
from ..permissions.rules import split_list
from ..permissions.settings import Notify

AllowedTools = Annotated[
    list[str] | None, Option("--allowedTools", metavar="RULES", help="Calls that need no question.")
]
DisallowedTools = Annotated[
    list[str] | None, Option("--disallowedTools", metavar="RULES", help="Calls to refuse.")
]


@dataclass(frozen=True)
class AgentOptions:
    model: Annotated[str | None, Option(metavar="NAME", help="The model.")] = None
    base_url: Annotated[str | None, Option(metavar="URL", help="A server of the Responses API.")] = None
    resume: Annotated[
        str | None, Option(metavar="RUN", help="Go on from this run, with its held changes.")
    ] = None
    mode: Annotated[
        str | None, Option("--permission-mode", metavar="MODE", help="auto, ask, acceptEdits or plan.")
    ] = None
    allowed: AllowedTools = None
    disallowed: DisallowedTools = None
    max_turns: Annotated[str | None, Option(metavar="N", help="Model calls for one task.")] = None
    max_tokens: Annotated[str | None, Option(metavar="N", help="Tokens for one task, in and out.")] = None

    def apply(self, options: PolicyOptions) -> PolicyOptions:
        """`options` with these flags as its top config layer."""
        allow, deny = (
            [rule for value in values or () for rule in split_list(value)]
            for values in (self.allowed, self.disallowed)
        )
        tables: dict[str, Mapping[str, object]] = {
            "agent": {key: getattr(self, key) for key in ("model", "base_url", "max_turns", "max_tokens")},
            "permissions": {"mode": self.mode, "allow": allow, "deny": deny},
        }
        given = {
            name: {key: value for key, value in table.items() if value} for name, table in tables.items()
        }
        flags = Layer.of(FLAGS, given)
        if options.cwd != options.workspace:
            flags = Layer(FLAGS, anchors.typed_in(options.cwd, flags.tables))
        layers = [*options.layers, flags]
        return replace(options, layers=layers, policy=combine(layers))

    def run_config(
        self,
        options: PolicyOptions,
        command: tuple[str, ...],
        ask: Ask | None,
        notify: Notify,
        announce: Notify,
    ) -> tuple[RunConfig, Provenance]:
        resume = runs.find(self.resume, options.cwd) if self.resume is not None else None
        policy, provenance = configure.for_conversation(self.apply(options), notify, resume, announce)
        return RunConfig(policy, options.workspace, command, ask, os.environ, resume, options.cwd), provenance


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
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for own in inspect.signature(command).parameters.values()
        for parameter in (shared.values() if own.name == "flags" else [own])
    ]

    def wrapper(**given: Any) -> T:
        flags = AgentOptions(**{name: given.pop(name) for name in shared})
        return command(flags=flags, **given)

    wrapper.__doc__ = command.__doc__
    wrapper.__dict__["__signature__"] = inspect.Signature(parameters)
    return wrapper

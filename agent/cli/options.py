"""The options that `run` and `chat` have beside exec's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated

from typer import Option

from sandbox.cli.options import PolicyOptions
from sandbox.policy.files import Layer
from sandbox.policy.layers import combine

from ..permissions.rules import split_list

Model = Annotated[str | None, Option(metavar="NAME", help="The model.")]
BaseUrl = Annotated[str | None, Option(metavar="URL", help="A server of the Responses API.")]
Resume = Annotated[str | None, Option(metavar="RUN", help="Go on from this run, with its held changes.")]
Mode = Annotated[
    str | None, Option("--permission-mode", metavar="MODE", help="auto, ask, acceptEdits or plan.")
]
Allowed = Annotated[
    list[str] | None, Option("--allowedTools", metavar="RULES", help="Calls that need no question.")
]
Disallowed = Annotated[
    list[str] | None, Option("--disallowedTools", metavar="RULES", help="Calls to refuse.")
]
MaxTurns = Annotated[str | None, Option(metavar="N", help="Model calls for one task.")]
MaxTokens = Annotated[str | None, Option(metavar="N", help="Tokens for one task, in and out.")]


def with_flags(
    chosen: PolicyOptions,
    mode: str | None,
    allowed: list[str] | None,
    disallowed: list[str] | None,
    **agent: str | None,
) -> PolicyOptions:
    allow, deny = (
        [rule for text in each or () for rule in split_list(text)] for each in (allowed, disallowed)
    )
    tables: dict[str, Mapping[str, object]] = {
        "agent": agent,
        "permissions": {"mode": mode, "allow": allow, "deny": deny},
    }
    given = {name: {key: value for key, value in table.items() if value} for name, table in tables.items()}
    layers = [*chosen.layers, Layer.of("the command line", given)]
    return replace(chosen, layers=layers, policy=combine(layers))

"""The config tables with which a profile describes another program, such as a coding agent."""

import re
from typing import Annotated, Any, Self

from sandbox.policy.rules import parse_rule
from sandbox.policy.table import AfterValidator, Field, Table, Text, Variable, model_validator

FORMATS = {".json": "json", ".toml": "toml", ".yml": "yaml", ".yaml": "yaml", ".env": "dotenv"}


def format_of(path: str) -> str | None:
    return FORMATS.get("." + path.rpartition(".")[2].lower())


def _place(text: str) -> str:
    if not re.fullmatch(r"(~|/etc)(/(?!\.\.?(/|$))[^/\0]+)+", text):
        raise ValueError(f"{text!r} must start with ~/ or /etc/, and have no `..` and no slash at its end")
    return text


ProgramPath = Annotated[str, AfterValidator(_place)]
Keys = bool | tuple[Text, ...]


class ModelServer(Table):
    url: Text = Field("", description="Its usual URL.")
    url_from: tuple[Variable, ...] = Field((), description="Variables that name another. The first set wins.")
    secrets: tuple[Variable, ...] = Field((), description="Optional secrets, for this server alone.")
    in_url: bool = Field(False, description="Whether it takes them in the query.")
    allow: bool = Field(True, description="Whether to allow it. Otherwise that takes a rule.")
    unless: Variable | None = Field(None, description="A variable that, if set, rules this server out.")
    login: tuple[Annotated[str, AfterValidator(lambda text: str(parse_rule(text)))], ...] = Field(
        (), description="Rules that hold instead, if none of those variables and secrets is set."
    )


class ProgramFile(Table):
    from_host: Keys = Field(False, description="Copy the host's file, or these keys of it, at each start.")
    kept: tuple[Text, ...] = Field(
        (), description="Keys of such a copy that a run may change, for its project."
    )
    shared: Keys = Field(False, description="Share the file, or these keys of it, between projects.")
    login: Keys = Field(
        False, description="The same for credentials. A run that has a key is not given them."
    )
    force: dict[str, Any] = Field({}, description="Keys to set. One whose ${VARIABLE} is unset is left out.")
    variables: dict[str, Variable] = Field(
        {}, description="The variable that each key of the host's file sets, or * for a table of them."
    )
    overrides_variables: bool = Field(False, description="Whether those win over the environment's.")


class Program(Table):
    show: tuple[ProgramPath, ...] = Field(
        (), description="The host's files and folders to show; the last name may be *."
    )
    moved: dict[ProgramPath, tuple[Text, ...]] = Field(
        {},
        description="Where else the host may have a path, as in ${NAME}/folder. The first that is set wins.",
    )
    files: dict[ProgramPath, ProgramFile] = Field({}, description="Its settings and its login.")
    passed: tuple[Variable, ...] = Field((), description="The host's variables to pass in; globs work.")
    defaults: dict[Variable, Text] = Field({}, description="Variables to set, unless they are passed.")

    @model_validator(mode="after")
    def _check_files(self) -> Self:
        for path, file in self.files.items():
            has_keys = (
                file.from_host or file.force or file.variables or isinstance(file.shared or file.login, tuple)
            )
            if has_keys and not format_of(path):
                raise ValueError(
                    f"{path} must end in one of {', '.join(FORMATS)}; to see it as it is, use `show`"
                )
            if (file.shared or file.login) and not path.startswith("~"):
                raise ValueError(f"{path} is not in home, so it cannot be shared")
            if file.shared and file.login and True in (file.shared, file.login):
                raise ValueError(f"{path} cannot be shared both whole and by its keys")
        return self

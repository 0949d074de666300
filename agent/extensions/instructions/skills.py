"""Skills and commands: instructions that the user calls up as `/name`, and the model with the Skill tool."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from ...permissions.rules import PermissionRule
from . import catalogue
from .catalogue import Catalogue
from .documents import Document
from .omissions import Omissions
from .sources import SourceFile
from .templates import INLINE_COMMAND

FOLDERS = (".claude/skills", ".agents/skills")
COMMANDS_FOLDER = ".claude/commands"
_SUPPORTED_FIELDS = (
    *(
        "name",
        "description",
        "when_to_use",
        "argument-hint",
        "arguments",
        "paths",
        "shell",
        "context",
        "agent",
    ),
    *("disable-model-invocation", "user-invocable", "allowed-tools", "disallowed-tools"),
    *("license", "compatibility", "metadata", "version", "author"),
)


@dataclass(frozen=True)
class Skill:
    path: str
    description: str
    body: str
    is_command: bool = False  # A file of .claude/commands, which has no folder of its own.
    hint: str = ""
    argument_names: tuple[str, ...] = ()
    for_model: bool = True
    for_user: bool = True
    disallowed: tuple[PermissionRule, ...] = ()
    subagent: str | None = None  # The type that runs it, for `context: fork`.

    @property
    def only_informs(self) -> bool:
        return not (self.subagent or self.disallowed or INLINE_COMMAND.search(self.body))


def wanted_files(folder: str, listed: list[str], omissions: Omissions) -> list[str]:
    """Of the files in a skills folder, each `NAME/SKILL.md`. The others in such a folder are the skill's own."""
    found = [path for path in listed if re.fullmatch(r"/[^/]+/skill\.md", path[len(folder) :], re.IGNORECASE)]
    folders = {os.path.dirname(path) for path in found}
    for path in listed:
        top = "/".join([folder, path[len(folder) + 1 :].partition("/")[0]]).rstrip("/")
        if top not in folders and path != f"{folder}/README.md":
            omissions.skip(top, "it is no folder with a SKILL.md that the sandbox can see")
    return found


def load(files: Mapping[str, list[SourceFile]], omissions: Omissions) -> Catalogue[Skill]:
    """`files` has the files of each folder, with the folder that wins a name first."""
    skills, aliases = Catalogue[Skill]("skill or command", omissions), dict[str, str]()
    for folder, found in files.items():
        for file in found:
            relative = file.path[len(folder) + 1 :]
            if folder.endswith(COMMANDS_FOLDER):
                stem = os.path.splitext(relative)[0].replace("/", ":")
                skills.add(file, stem, lambda document: _skill(document, True, omissions), named=False)
            else:
                alias = os.path.dirname(relative)
                name = skills.add(
                    file, alias, lambda document: _skill(document, False, omissions), named=True
                )
                if name:
                    aliases.setdefault(alias, name)
    skills.aliases = {alias: name for alias, name in aliases.items() if alias not in skills}
    return skills


def _skill(document: Document, is_command: bool, omissions: Omissions) -> Skill:
    if not (
        description := document.text("description") or document.body.partition("\n")[0].strip("# ")[:200]
    ):
        raise ValueError("it is empty")
    if document.text("shell").lower() not in ("", "bash") and INLINE_COMMAND.search(document.body):
        raise ValueError("its commands are for another shell than bash")
    scope = ", ".join(document.items("paths"))
    forks = document.text("context").lower() == "fork"
    names = document.get("arguments")
    # Some tools give each argument a table, which Claude Code does not read either.
    has_names = isinstance(names, str) or (isinstance(names, list) and all(isinstance(n, str) for n in names))
    skill = Skill(
        document.path,
        " ".join(
            filter(None, (description, document.text("when_to_use"), scope and f"Only for the files {scope}"))
        ),
        document.body,
        is_command,
        document.text("argument-hint"),
        tuple(document.words("arguments")) if has_names else (),
        for_model=not document.flag("disable-model-invocation", False),
        for_user=document.flag("user-invocable", True),
        disallowed=document.rules("disallowed-tools"),
        subagent=(document.text("agent") or "general-purpose") if forks else None,
    )
    unused = {"context", "agent"} if not forks else set()
    unused |= set() if has_names else {"arguments"}
    document.report_unsupported([field for field in _SUPPORTED_FIELDS if field not in unused], omissions)
    catalogue.report_partial(document.path, skill.disallowed, omissions)
    if document.get("allowed-tools"):
        omissions.add("this grants nothing, as only your own rules do", document.path, "allowed-tools")
    return skill

"""Skills, in the Agent Skills format. The prompt has their names and descriptions, and a tool loads a body."""

import os

from sandbox.util import paths

from ..core.tool import Arguments, Intent, ToolContext, ToolError, ToolOutput, TypedTool
from ..environment import SandboxEnvironment
from ..permissions.settings import Notify
from . import documents
from .documents import Document

FOLDERS = (".claude/skills", ".agents/skills")
_SUPPORTED_FIELDS = (
    "name",
    "description",
    "license",
    "compatibility",
    "metadata",
    "version",
    "disable-model-invocation",
)


def find(env: SandboxEnvironment, include_user: bool, notify: Notify) -> dict[str, Document]:
    """The skills by name. The user's own wins over the workspace's of the same name."""
    roots = [env.workspace, *([str(paths.home())] if include_user else [])]
    files = documents.read_in_sandbox(
        env, [f"{root}/{name}" for root in roots for name in FOLDERS], "/SKILL.md"
    )
    found = {}
    for skill in documents.parse_all(files, notify):
        skill.warn_unsupported(_SUPPORTED_FIELDS, notify)
        if skill.text("disable-model-invocation").lower() != "true":
            found[skill.text("name")[:64] or os.path.basename(os.path.dirname(skill.path))] = skill
    return dict(sorted(found.items()))


class _SkillArguments(Arguments):
    skill: str


class LoadSkill(TypedTool[_SkillArguments]):
    name, arguments_model = "Skill", _SkillArguments

    def __init__(self, skills: dict[str, Document]) -> None:
        self._skills = skills
        listing = "".join(f"\n- {name}: {skill.text('description')[:1024]}" for name, skill in skills.items())
        self.description = (
            f"Load a skill's instructions before doing a task that it fits. The skills:{listing}"
        )

    def plan(self, arguments: _SkillArguments, context: ToolContext) -> Intent:
        if arguments.skill not in self._skills:
            raise ToolError(f"there is no such skill. The skills are: {', '.join(self._skills)}")
        return Intent("read", arguments.skill, subject=arguments.skill)

    def act(self, arguments: _SkillArguments, context: ToolContext) -> ToolOutput:
        skill = self._skills[arguments.skill]
        return ToolOutput(f"This skill's files are in {os.path.dirname(skill.path)}\n\n{skill.body}")

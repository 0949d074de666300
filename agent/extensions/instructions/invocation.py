"""Uses a skill or command, for the user's `/name` and for the Skill tool."""

import os
import re
from collections.abc import Iterator
from copy import copy
from difflib import get_close_matches

from sandbox.util.text import printable

from ...core.conversation import Conversation, Item, message
from ...core.tool import Arguments, Intent, Refused, ToolContext, ToolError, ToolOutput, TypedTool
from ...permissions.rules import PermissionRule
from ...permissions.settings import Notify
from ...runner import Runner
from . import mentions
from .catalogue import Catalogue
from .skills import Skill
from .sources import Sources
from .templates import Template

_SLASH_COMMAND = re.compile(r"\s*/([^\s/]+)(?:\s+(.*))?", re.DOTALL)
# These exit with 1 when they find nothing, or find a difference.
_SEARCH = re.compile(r"(?:^|[|;&\n])\s*(?:[ef]?grep|rg|find|diff|test|\[|git (?:diff|grep))\s[^|;&\n]*$")


class Invoker:
    """Tools are called through the runner of the conversation that uses the skill, so it gains none by that."""

    def __init__(self, skills: Catalogue[Skill], sources: Sources, notify: Notify) -> None:
        self.skills, self.sources, self._env, self._notify = skills, sources, sources.env, notify
        self.disallowed: dict[PermissionRule, str] = {}  # Until the task ends, with the skill that has each.

    @property
    def commands(self) -> dict[str, str]:
        entries = self.skills.entries
        names = {name: name for name in entries} | self.skills.aliases
        return {
            name: printable(f"{skill.description[:200]} {skill.hint[:100]}".strip())
            for name, target in sorted(names.items())
            if (skill := entries.get(target)) and skill.for_user and _SLASH_COMMAND.fullmatch(f"/{name}")
            if " " not in name
        }

    def expand(self, task: str, runner: Runner, conversation: Conversation) -> Iterator[Item]:
        """The messages that follow the user's. Nothing runs until it is iterated, so a hook can refuse first."""
        try:
            if (typed := _SLASH_COMMAND.fullmatch(task)) and (name := self._typed_name(typed[1])):
                outputs = self.invoke(name, typed[2] or "", runner, conversation, typed_by_user=True)
            else:
                outputs = mentions.attach(task, runner, self.sources, self._notify)
        except ToolError as error:
            raise Refused(str(error)) from None
        yield from (message("user", output.text, output.images) for output in outputs)

    def invoke(
        self, name: str, arguments: str, runner: Runner, conversation: Conversation, *, typed_by_user: bool
    ) -> list[ToolOutput]:
        """The skill's text, and then the files that it names. Raises ToolError."""
        skill, env = self.skills.entries[name], self._env
        folder = env.to_guest_path(os.path.dirname(skill.path))
        variables = {
            "CLAUDE_SKILL_DIR": folder,
            "CLAUDE_PROJECT_DIR": env.to_guest_path(env.workspace),
            "CLAUDE_SESSION_ID": env.run_id,
            "CLAUDE_EFFORT": env.policy.agent.reasoning_effort or "medium",
        }
        template = Template(skill.body, arguments, skill.argument_names, variables)
        text = template.render(lambda command: _run(name, command, runner))
        self.disallowed |= dict.fromkeys(skill.disallowed, name)
        text = text if skill.is_command else f"This skill's files are in {folder}\n\n{text}"
        if template.skips_first_argument:
            self._notify(f"/{name} has no $0, so its first argument is not used: $1 is the second")
        files = mentions.attach(f"{arguments}\n\n{template.prose()}", runner, self.sources, self._notify)
        if skill.subagent:
            prompt = "\n\n".join((text, *(file.text for file in files)))
            answer = mentions.call_tool(runner, "Agent", {"subagent_type": skill.subagent, "prompt": prompt})
            if not answer.ok:
                raise ToolError(f"/{name} could not run in the subagent {skill.subagent}: {answer.text}")
            return [ToolOutput(f"A subagent has carried out /{name}. Its answer:\n{answer.text}")]
        _keep_for_compaction(conversation, name, text, env.policy.agent.context_window)
        return [ToolOutput(f"The instructions of /{name}:\n\n" * typed_by_user + text), *files]

    def _typed_name(self, word: str) -> str | None:
        if (name := self.skills.resolve(word)) not in self.skills.entries:
            hint = "".join(
                f"; did you mean /{near}?"
                for near in get_close_matches(word[:200].lower(), self.commands, n=1)
            )
            self._notify(f"there is no command /{word[:100]}, so it is sent as ordinary text{hint}")
            return None
        if not self.skills.entries[name].for_user:
            raise ToolError(f"/{name} is only for the model: it has user-invocable: false")
        return name


def _run(name: str, command: str, runner: Runner) -> str:
    output = mentions.call_tool(runner, "Bash", {"command": command})
    found_nothing = re.match(r"exit code 1$", output.text, re.MULTILINE) and _SEARCH.search(command)
    if not (output.ok or found_nothing):
        raise ToolError(f"/{name} was not used, as its command failed: {command}\n{output.text[:2000]}")
    return re.sub(r"\Aexit code [01](?:\nstdout:\n|\n|\Z)", "", output.text)


def _keep_for_compaction(conversation: Conversation, name: str, text: str, context_window: int) -> None:
    """The latest text is always kept, and earlier ones while there is room."""
    kept = {other: each for other, each in conversation.state.get("skills", {}).items() if other != name}
    while kept and len(text) + sum(map(len, kept.values())) > context_window // 2:
        del kept[next(iter(kept))]
    conversation.set_state("skills", kept | {name: f"The instructions of /{name}, from earlier:\n\n{text}"})


class _SkillArguments(Arguments):
    skill: str
    args: str = ""


class LoadSkill(TypedTool[_SkillArguments]):
    name, arguments_model = "Skill", _SkillArguments
    _runner: Runner
    _conversation: Conversation

    def __init__(self, invoker: Invoker) -> None:
        self._invoker, self._skills = invoker, invoker.skills
        self.offered = {name: skill for name, skill in self._skills.entries.items() if skill.for_model}
        listing = self._skills.listing(self.offered, invoker.sources.env.policy.agent.context_window)
        self.description = (
            f"Load a skill's instructions before doing a task that it fits. The skills:{listing}"
        )

    def bound_to(self, runner: Runner, conversation: Conversation) -> "LoadSkill":
        bound = copy(self)
        bound._runner, bound._conversation = runner, conversation
        return bound

    def plan(self, arguments: _SkillArguments, context: ToolContext) -> Intent:
        return self.intent_of(self._name(arguments), arguments.args)

    def intent_of(self, name: str, arguments: str = "") -> Intent:
        return Intent(
            "read" if self.offered[name].only_informs else "internal",
            f"{name} {arguments[:200]}".strip(),
            subject=name,
            other_subjects=self._skills.spellings(name, arguments),
            arguments={"skill": name},
        )

    def act(self, arguments: _SkillArguments, context: ToolContext) -> ToolOutput:
        name = self._name(arguments)
        outputs = self._invoker.invoke(
            name, arguments.args, self._runner, self._conversation, typed_by_user=False
        )
        text, path = "\n\n".join(output.text for output in outputs), self.offered[name].path
        if len(text) > context.max_output:
            rest = f"\n[cut: too long. Read the rest in {path}]"
            text = text[: max(0, context.max_output - len(rest))] + rest
            omissions = self._invoker.sources.omissions
            omissions.add(f"cut, as a tool's output may take {context.max_output:,} characters", path)
            omissions.flush()
        images = tuple(image for output in outputs for image in output.images)
        return ToolOutput(text, images=images, response={"success": True, "commandName": name})

    def _name(self, arguments: _SkillArguments) -> str:
        if (name := self._skills.resolve(arguments.skill.strip().removeprefix("/"))) not in self.offered:
            raise self._skills.no_such(name, self.offered)
        return name

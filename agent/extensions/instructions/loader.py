"""Finds an agent's guides, skills, commands and subagents, and binds each conversation to their restrictions."""

import os
from collections.abc import Collection
from pathlib import Path

from sandbox.util import paths

from ...approvals import Approver
from ...core.conversation import Conversation
from ...core.tool import Intent, Refused, Tool, ToolContext
from ...environment import SandboxEnvironment
from ...permissions.settings import Notify
from ...runner import Runner
from ..host import ExtensionHost
from . import catalogue, skills, subagents
from .guides import Guides
from .invocation import Invoker, LoadSkill
from .omissions import Omissions
from .sources import SourceFile, Sources

_OUTPUT_STYLES = ".claude/output-styles"
_MANAGED_GUIDES = ("/etc/claude-code/CLAUDE.md", "/Library/Application Support/ClaudeCode/CLAUDE.md")
_Files = dict[str, list[SourceFile]]


class Instructions:
    """Skills, commands and subagents are read once, since the list of tools must not change."""

    def __init__(
        self, host: ExtensionHost, env: SandboxEnvironment, approver: Approver, notify: Notify
    ) -> None:
        self._omissions = Omissions(env.workspace, notify)
        self._sources = Sources(env, approver, self._omissions)
        self.guides = Guides(self._sources)
        skill_files, subagent_files = self._read()
        found = skills.load(skill_files, self._omissions)
        self.invoker = Invoker(found, self._sources, notify)
        self._skill_tool, permissions = LoadSkill(self.invoker), approver.permissions
        preloadable = {
            name: skill
            for name, skill in self._skill_tool.offered.items()
            if skill.only_informs
            and permissions.evaluate("Skill", self._skill_tool.intent_of(name)).decision == "allow"
        }
        window = env.policy.agent.context_window
        files = (file for each in subagent_files.values() for file in each)
        self._subagents = subagents.load(files, preloadable, window, self._omissions)
        self.agent_tool = subagents.Delegate(host, self._subagents, window)

    @property
    def skill_tools(self) -> list[Tool]:
        return [self._skill_tool] if self._skill_tool.offered else []

    def report(self, tools: Collection[str]) -> None:
        """Say what was left out. `tools` are the names of all that exist."""
        subagents.report_unknown_tools(self._subagents, tools, self._omissions)
        self._omissions.flush()

    def bind(self, runner: Runner, conversation: Conversation) -> None:
        """Call this for each conversation's runner, before it runs anything."""
        if "Skill" in runner.tools:
            runner.tools["Skill"] = self._skill_tool.bound_to(runner, conversation)
        subagent, max_turns, turns = None, None, set[int]()
        if runner.agent:
            self.agent_tool.observe(conversation)
            subagent = self._subagents.entries[runner.agent]
            max_turns = subagent.max_turns

        def check(tool: str, intent: Intent, context: ToolContext) -> None:
            for rule, skill in list(self.invoker.disallowed.items()):
                if catalogue.disallows([rule], tool):
                    raise Refused(f"/{skill} disallows {rule.text} until the user's next message")
            turns.add(context.turn)
            if max_turns and len(turns - {0}) > max_turns:
                raise Refused(
                    f"you have had your {max_turns} turns (maxTurns): answer now, with what you have"
                )
            if subagent and tool == "Bash":
                subagent.check_command(intent, context)

        runner.check = check

    def _read(self) -> tuple[_Files, _Files]:
        """The files of skills and commands, and of subagents, by folder. The folder that wins a name is first.

        The user's skill wins over a project's, and a project's subagent over the user's.
        """
        sources, home = self._sources, paths.home()
        skill_names = (*reversed(skills.FOLDERS), skills.COMMANDS_FOLDER)
        projects = sources.project_folders()[::-1]
        skill_folders, agent_folders, styles = (
            [os.path.join(project, name) for project in projects for name in names]
            for names in (skill_names, subagents.FOLDERS, [_OUTPUT_STYLES])
        )
        listed = sources.list_in_sandbox([*skill_folders, *agent_folders, *styles])
        unsupported = [path for folder in styles for path in listed.pop(folder)]
        on_host: list[str] = []
        if sources.env.provenance.user_files:
            own_skills = [str(home / name) for name in skill_names]
            own_agents = [str(paths.config() / "agents"), str(home / ".claude/agents")]
            listed |= {folder: sources.list_on_host(Path(folder)) for folder in (*own_skills, *own_agents)}
            # A skill is read in the sandbox, where its scripts must be within reach too.
            on_host = [path for folder in (own_skills[-1], *own_agents) for path in listed[folder]]
            skill_folders, agent_folders = [*own_skills, *skill_folders], [*agent_folders, *own_agents]
            unsupported += map(
                str, (*home.glob(f"{_OUTPUT_STYLES}/*.md"), *home.glob(".claude/plugins/cache/*/*"))
            )
            unsupported += filter(os.path.exists, _MANAGED_GUIDES)
        for path in unsupported:
            self._omissions.skip(path, "plugins, output styles and managed guides are not supported")
        for folder in listed:
            if folder.endswith("/skills"):
                listed[folder] = skills.wanted_files(folder, listed[folder], self._omissions)
        in_sandbox = {path for found in listed.values() for path in found}.difference(on_host)
        files = sources.read_in_sandbox(sorted(in_sandbox)) | sources.read_on_host(on_host)

        def by_folder(folders: list[str]) -> _Files:
            return {folder: [files[path] for path in listed[folder] if path in files] for folder in folders}

        return by_folder(skill_folders), by_folder(agent_folders)

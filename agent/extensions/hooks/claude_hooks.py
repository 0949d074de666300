"""Turns the `hooks` of Claude Code's files into our [hooks] table. A guard that cannot be run stops the run."""

import hashlib
import itertools
import json
import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sandbox.filesystem import git
from sandbox.policy import trust
from sandbox.policy.extension_tables import GUARD_EVENTS, TOOL_EVENTS, Hooks
from sandbox.policy.files import WORKSPACE_FILE, Layer, parse_layer, read_small
from sandbox.policy.layers import user_file
from sandbox.policy.models import Policy
from sandbox.util import paths
from sandbox.util.errors import PolicyError

from ...permissions.settings import CLAUDE_FILES, Notify, claude_files, parse_claude_file
from . import matching

# Events that we lack. At these a hook can block something that also happens here.
_MISSING_LOOP_EVENTS = ("PostToolBatch", "TaskCreated", "TaskCompleted")
_MISSING_TYPED_EVENTS = ("UserPromptExpansion", "PreModelSwitch")  # It takes a user's /command.
# At these it cannot block, or only something that never happens here.
_MISSING_OTHER_EVENTS = (
    *("Notification", "Setup", "StopFailure", "PermissionDenied", "InstructionsLoaded", "MessageDisplay"),
    *("CwdChanged", "FileChanged", "DirectoryAdded", "PostModelSwitch", "ConfigChange", "TeammateIdle"),
    *("WorktreeCreate", "WorktreeRemove", "Elicitation", "ElicitationResult"),
)
_EVENTS = {
    name.lower(): name
    for name in (*Hooks.model_fields, *_MISSING_LOOP_EVENTS, *_MISSING_TYPED_EVENTS, *_MISSING_OTHER_EVENTS)
}
_KEYS = {"command": "command", "args": "args", "if": "if", "timeout": "timeout", "onFailure": "on_failure"}
_SWITCH = "disableAllHooks"
# These do not change what a hook decides. `once` counts only in a skill.
_INERT_KEY = re.compile(r"statusMessage|once|rewake\w+|description|name|id|[_$]?comment\w*|[_/#].*")


@dataclass(frozen=True)
class _Entry:
    """One hook as its file has it, which may be in any shape."""

    event: str
    group: Any
    hook: Any

    @property
    def id(self) -> str:
        """For `agent.skip_hooks`. Any edit of the hook changes it."""
        text = json.dumps([self._get(self.group, "matcher"), self.hook], sort_keys=True, default=str)
        return f"{self.event}:{hashlib.sha256(text.encode()).hexdigest()[:8]}"

    @property
    def key(self) -> tuple[object, ...]:
        """What it runs and when, to compare it with a hook of the config."""
        args = self._get(self.hook, "args")
        args = list(args) if isinstance(args, list | tuple) else []
        matcher, condition = self._get(self.group, "matcher") or "", self._get(self.hook, "if") or None
        return self.event, self._get(self.hook, "command"), args, matcher, condition, self.is_background

    @property
    def label(self) -> str:
        values = (self._get(self.hook, key) for key in ("command", "prompt", "url", "tool"))
        return f"{self.event} {str(next(filter(None, values), self.hook))[:60]!r}"

    @property
    def type(self) -> str:
        return str(self._get(self.hook, "type") or "command").strip().lower()

    @property
    def is_background(self) -> bool:
        flags = (self._get(self.hook, key) for key in ("async", "asyncRewake"))
        return self.type == "command" and "true" in (str(f).lower() for f in flags)

    def is_guard(self, events: Collection[str] | None) -> bool:
        """Whether it could block something that can happen in a run with these guard events, or in any."""
        if self.is_background:
            return False
        if self.event.lower() not in _EVENTS:  # It may be a misspelt one.
            return True
        if self.event not in TOOL_EVENTS and self._get(self.hook, "if"):  # Claude Code never runs it either.
            return False
        if events is None:
            return self.event in (*GUARD_EVENTS, *_MISSING_LOOP_EVENTS, *_MISSING_TYPED_EVENTS)
        has_loop = "Stop" in events
        return self.event in events or (has_loop and self.event in _MISSING_LOOP_EVENTS)

    def table(self) -> dict[str, Any]:
        """Raises PolicyError, with the reason, if we cannot run it as it is written."""
        group, hook = self.group, self.hook
        if self.event not in Hooks.model_fields:
            raise PolicyError("there is no such event here")
        if not (isinstance(group, dict) and isinstance(hook, dict)) or hook is group:
            raise PolicyError('it is not in the form [{"matcher": ..., "hooks": [{"command": ...}]}]')
        if self.type != "command":
            raise PolicyError(f"it is of type {self.type}, and only commands are supported")
        if hook.get("shell", "bash") != "bash" and hook.get("args") is None:
            raise PolicyError(f"it is written for {hook['shell']}")
        keys = (hook.keys() - {*_KEYS, "type", "shell", "async", "asyncRewake"}) | (
            group.keys() - {"matcher", "hooks"}
        )
        if unknown := sorted(key for key in keys if not _INERT_KEY.fullmatch(key)):
            raise PolicyError(f"it has the unknown key {', '.join(unknown)}")
        matcher = group.get("matcher") or ""
        table = {ours: hook[theirs] for theirs, ours in _KEYS.items() if hook.get(theirs) not in (None, "")}
        table["matcher"] = "|".join(map(str, matcher)) if isinstance(matcher, list) else matcher
        table |= {"async": True} if self.is_background else {}
        Policy(hooks={self.event: [table]})
        matching.condition_rule(table.get("if", "*"))
        return table

    @staticmethod
    def _get(table: object, key: str) -> object:
        return table.get(key) if isinstance(table, dict) else None


@dataclass
class _Omissions:
    """The hooks of one file that will not run."""

    source: str
    skipped: Collection[str]
    events: Collection[str] | None
    guards: dict[str, str] = field(default_factory=dict)  # By their ids.
    others: list[str] = field(default_factory=list)

    def add(self, entry: _Entry, reason: str) -> None:
        if not entry.is_guard(self.events):
            self.others.append(f"{entry.label} ({reason})")
        elif entry.id in self.skipped:
            self.others.append(f"{entry.label} (agent.skip_hooks)")
        else:
            self.guards[entry.id] = f"\n  {entry.label}: {reason}"

    def check(self, cure: str) -> None:
        if self.guards:
            raise PolicyError(
                f"{self.source} has guard hooks that cannot be run:{''.join(self.guards.values())}\n{cure}\n"
                f"to run without them, put this under [agent] in {user_file()}: "
                f"skip_hooks = {json.dumps(list(self.guards))}"
            )


def find_layers(
    workspace: Path,
    skipped: Collection[str],
    notify: Notify,
    warn: Notify,
    events: Collection[str] | None = None,
) -> list[Layer]:
    """The hooks of the user's and the workspace's settings. With `events`, only the guards at those.

    A workspace's hooks count only once the user has trusted the exact content of their file.
    """
    files = list(claude_files(workspace))
    switches = [file.given[_SWITCH] for file in files if file.trusted and _SWITCH in file.given]
    layers, left_out = [], []
    for folder, name, given, trusted in files:
        if not (entries := list(_entries(given.get("hooks")))):
            continue
        omissions = _Omissions(str(folder / name), skipped, events)
        # A project cannot switch off the user's own guards.
        if switches[-1:] == [True] and (folder == workspace or given.get(_SWITCH) is True):
            omissions.others.append(f"all ({_SWITCH})")
        elif not trusted:
            _pass_over_untrusted(entries, omissions, f"{trust.command(folder)} {name}", notify, warn)
        elif tables := _tables(entries, omissions):
            layers.append(Layer.of(omissions.source, {"hooks": tables}))
        if omissions.others:
            left_out.append(f"{omissions.source}: {', '.join(omissions.others)}")
    if left_out:
        notify(f"these hooks are passed over: {'; '.join(left_out)}")
    return layers


def _tables(entries: list[_Entry], omissions: _Omissions) -> dict[str, list[dict[str, Any]]]:
    tables: dict[str, list[dict[str, Any]]] = {}
    for entry in entries:
        try:
            table = entry.table()
            if omissions.events is not None and entry.event not in omissions.events:
                raise PolicyError("only guards run here")
            tables.setdefault(entry.event, []).append(table)
        except PolicyError as error:
            omissions.add(entry, " ".join(str(error).split()))
    omissions.check("to go on, change or remove them")
    return tables


def _pass_over_untrusted(
    entries: list[_Entry], omissions: _Omissions, command: str, notify: Notify, warn: Notify
) -> None:
    """A stranger's guards are not the user's until they are accepted. But an edit must not lift one that was."""
    guards = [
        entry for entry in entries if entry.is_guard(omissions.events) and entry.id not in omissions.skipped
    ]
    if trust.was_ever_trusted(Path(omissions.source)):
        for entry in guards:
            omissions.add(entry, "the file has changed since it was trusted")
        omissions.check(f"to accept them: {command}")
    named = f", even the guards: {', '.join(entry.label for entry in guards)}" * bool(guards)
    say = warn if guards else notify
    say(f"{omissions.source} is not trusted, so its hooks are passed over{named}\nto accept them: {command}")


def can_block(event: str) -> bool:
    return _Entry(_event_name(event), {}, {}).is_guard(None)


def check_other_folders(
    cwd: Path,
    workspaces: Sequence[Path],
    policy: Policy,
    notify: Notify,
    events: Collection[str] | None = None,
) -> None:
    """A project's hooks run only in its own workspace. So its trusted guards stop a run from a subfolder."""
    running = [
        (event, hook.command, list(hook.args or ()), hook.matcher, hook.condition, hook.background)
        for event, hooks in policy.hooks
        for hook in hooks
    ]
    top = git.enclosing_checkout(str(workspaces[0])) or "/"
    folders = (each for each in (cwd, *cwd.parents) if each not in workspaces)
    for folder, name in itertools.product(folders, (WORKSPACE_FILE, *CLAUDE_FILES)):
        path = folder / name
        if paths.holds_home(str(folder)) or not (trust.was_ever_trusted(path) and path.is_file()):
            continue
        content = read_small(path)
        given = (
            parse_layer(path, content).tables if name == WORKSPACE_FILE else parse_claude_file(path, content)
        )
        is_off = given.get(_SWITCH) is True and trust.is_trusted(path, content)
        omissions = _Omissions(str(path), policy.agent.skip_hooks, events)
        for entry in (entry for entry in _entries(given.get("hooks")) if entry.key not in running):
            if is_off or not folder.is_relative_to(top):  # As for a worktree inside its project.
                omissions.others.append(entry.label)
            else:
                omissions.add(entry, "its folder is not the workspace")
        flag = "--no-project" if folder.is_relative_to(workspaces[0]) else f"-C {shlex.quote(str(folder))}"
        omissions.check(cure := f"to run them, make that folder the workspace: {flag}")
        if omissions.others:
            notify(f"these hooks are passed over: {path}: {', '.join(omissions.others)}\n{cure}")


def _event_name(written: str) -> str:
    return _EVENTS.get(re.sub(r"[\s_-]", "", written).lower(), written)


def _entries(hooks: object) -> Iterator[_Entry]:
    """What has the wrong shape is an entry too, so that it is not overlooked."""
    for key, groups in (hooks if isinstance(hooks, dict) else {"hooks": hooks}).items():
        if not groups or (isinstance(groups, str) and _INERT_KEY.fullmatch(str(key))):
            continue
        event = _event_name(str(key))
        for group in groups if isinstance(groups, list | tuple) else [groups]:
            listed = group.get("hooks", [group]) if isinstance(group, dict) else [group]
            for hook in listed if isinstance(listed, list) else [listed] * bool(listed):
                yield _Entry(event, group, hook)

"""Loads rules from Claude Code's settings and from saved answers, and compiles denials into the sandbox's policy."""

import os
import shlex
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit

from sandbox.policy import anchors, editing, srt, trust
from sandbox.policy.config_files import ConfigFile
from sandbox.policy.files import WORKSPACE_FILE, Layer, parse_json, read_layer
from sandbox.policy.layers import is_strangers, merge, restrictions
from sandbox.policy.models import Policy
from sandbox.util import paths
from sandbox.util.errors import PolicyError

from .evaluate import Permissions
from .rules import EDITORS, READERS, PermissionRule

CLAUDE_FILES = (".claude/settings.json", ".claude/settings.local.json")
_KINDS = ("deny", "ask", "allow")
_CLAUDE_MODES = {
    "default": "ask",
    "dontAsk": "ask",
    "acceptEdits": "acceptEdits",
    "plan": "plan",
    "auto": "auto",
}
Notify = Callable[[str], None]


class ClaudeFile(NamedTuple):
    folder: Path
    name: str
    given: dict[str, Any]
    trusted: bool  # Whether it may widen the policy.

    @property
    def path(self) -> Path:
        return self.folder / self.name


def saved_file(workspace: str | Path) -> Path:
    """The file of one workspace's `always` answers. It is outside the workspace, so the sandbox cannot edit it."""
    return paths.workspace_state(workspace) / "permissions.toml"


def save(workspace: str, kind: str, rule: str) -> None:
    editing.append(saved_file(workspace), "permissions", kind, rule)


def forget(workspace: str, kind: str, rule: str) -> None:
    path = saved_file(workspace)
    if path.exists():
        saved = dict(read_layer(path).tables.get("permissions", {}))
        saved[kind] = [existing for existing in saved.get(kind, ()) if existing != rule]
        paths.replace_file(path, tomlkit.dumps({"permissions": saved}).encode())


def find_layers(workspace: Path, notify: Notify, cwd: Path | None = None) -> Iterator[Layer]:
    """Claude Code's settings, the user's and then the workspace's, and the saved answers."""
    for file in claude_files(workspace):
        layer = _claude_layer(file.path, file.given, file.trusted, workspace, notify)
        is_users = file.folder != workspace and cwd != workspace
        yield Layer(layer.source, anchors.also_from(cwd, layer.tables)) if cwd and is_users else layer
    if saved_file(workspace).exists():
        yield read_layer(saved_file(workspace))


def other_layers(workspace: Path, cwd: Path, notify: Notify) -> Iterator[Layer]:
    """The deny and ask rules of the other folders at and above `cwd`, from their settings and saved answers."""
    for folder in (cwd, *cwd.parents):
        if folder == workspace or paths.holds_home(str(folder)):
            continue
        found = [read_layer(saved_file(folder))] if saved_file(folder).exists() else []
        for name in CLAUDE_FILES:
            if os.path.lexists(path := folder / name) and not is_strangers(folder, ".claude", notify):
                given = parse_claude_file(path, ConfigFile.read(path).of_workspace())
                found.append(_claude_layer(path, given, False, folder, lambda _: None))
        for layer in found:
            yield Layer(layer.source, anchors.of_file_in(folder, restrictions(layer, {})))


def claude_files(workspace: Path, names: Iterable[str] = CLAUDE_FILES) -> Iterator[ClaudeFile]:
    """The user's settings, and then those of the workspace's `names` that exist."""
    for folder, name in ((paths.home(), CLAUDE_FILES[0]), *((workspace, name) for name in names)):
        if os.path.lexists(path := folder / name):
            file = ConfigFile.read(path)
            content = file.of_workspace() if folder == workspace else file.accepted()
            trusted = folder != workspace or trust.is_trusted(path, content)
            yield ClaudeFile(folder, name, parse_claude_file(path, content), trusted)


def parse_claude_file(path: Path, content: bytes) -> dict[str, Any]:
    """Fail closed: a file that cannot be parsed may hold denials, so it is an error and not a notice."""
    try:
        return parse_json(path, content)
    except PolicyError as error:
        raise PolicyError(f"{error}\nto run without it: --no-config") from None


def _claude_layer(path: Path, whole: dict[str, Any], trusted: bool, workspace: Path, notify: Notify) -> Layer:
    """The permissions of a settings file, of which an untrusted one can only restrict, and its sandbox's denials."""
    if not isinstance(given := whole.get("permissions") or {}, dict):
        raise PolicyError(f"{path}: the file and its permissions must be JSON objects")
    lists = {kind: given.get(kind) or [] for kind in _KINDS}
    table: dict[str, Any] = {kind: _valid_rules(path, kind, rules, notify) for kind, rules in lists.items()}
    if mode := _CLAUDE_MODES.get(str(given.get("defaultMode"))):
        table["mode"] = mode
    if unsupported := [
        key for key in given if key not in _KINDS and not (key == "defaultMode" and mode) and given[key]
    ]:
        notify(
            f"{path}: not supported, and passed over: {', '.join(f'permissions.{key}' for key in unsupported)}"
        )
    widening = [key for key in ("allow", "mode") if table.get(key) and table[key] != "plan"]
    if widening and not trusted:
        notify(
            f"{path} is not trusted, so only its deny and ask rules count\n"
            f"to accept the rest: {trust.command(path.parent.parent)}"
        )
        table = {key: value for key, value in table.items() if key not in widening}
    tables = {
        "permissions": {
            key: tuple(value) if key in _KINDS else value for key, value in table.items() if value
        }
    }
    return Layer.of(str(path), merge(tables, _sandbox_denials(path, whole.get("sandbox"), workspace, notify)))


def _sandbox_denials(path: Path, block: object, workspace: Path, notify: Notify) -> dict[str, Any]:
    """Paths become Read and Edit rules, which bind the file tools as well as commands."""
    converted = srt.convert(path, {"sandbox": block}, workspace)
    files = converted.denials.get("filesystem", {})
    tables: dict[str, Any] = (
        {"network": converted.denials["network"]} if "network" in converted.denials else {}
    )
    rules = tuple(
        f"{tool}({'/' * glob.startswith('/')}{glob})"
        for key, tool in (("hide", "Read"), ("protect", "Edit"))
        for glob in files.get(key, ())
        if (tool, glob) != ("Read", "~")
    )
    if "~" in files.get("hide", ()):  # As a rule, it would deny a workspace in home too.
        tables["filesystem"] = {"hide": ("~",)}
    if converted.left_out:
        notify(f"{path}: in `sandbox`, not supported, and passed over: {'; '.join(converted.left_out)}")
    if converted.grants and not (workspace / WORKSPACE_FILE).exists():
        notify(
            f"{path}: in `sandbox`, only the denials count\n"
            f"to convert its grants: sandbox init --from {shlex.quote(str(path))}"
        )
    elif converted.grants:
        notify(f"{path}: in `sandbox`, only the denials count; grants come from {WORKSPACE_FILE}")
    return tables | ({"permissions": {"deny": rules}} if rules else {})


def _valid_rules(path: Path, kind: str, rules: object, notify: Notify) -> list[str]:
    """A bad allow rule is skipped with a notice. A bad deny or ask rule is an error."""
    if not isinstance(rules, list) or not all(isinstance(rule, str) for rule in rules):
        raise PolicyError(f"{path}: permissions.{kind} must be a list of rules in quotes")
    valid = []
    for rule in filter(str.strip, rules):
        try:
            valid.append(PermissionRule.parse(rule, "/").text)
        except PolicyError as error:
            if kind != "allow":
                raise PolicyError(f"{path}: {error}") from None
            notify(f"{path}: passed over a {error}")
    return valid


def compile_denials(policy: Policy, workspace: Path) -> Policy:
    """Add the Read and Edit denials to the sandbox's own policy, so that they also apply to commands."""
    denials = [rule for rule in Permissions.of(policy.permissions, str(workspace)).deny if rule.specifier]
    added = {
        "hide": tuple(rule.sandbox_glob for rule in denials if rule.tool in READERS),
        "protect": tuple(rule.sandbox_glob for rule in denials if rule.tool in EDITORS),
    }
    return Policy(**merge(policy.model_dump(exclude_unset=True), {"filesystem": added}))


def rebase_rules(rules: Iterable[str], rebase: Callable[[str], Iterable[str]]) -> Iterator[str]:
    """The rules as another folder must write them. `rebase` does that for a glob."""
    for rule in (PermissionRule.parse(text, "/") for text in rules):
        if rule.specifier and rule.tool in (*READERS, *EDITORS):
            globs = list(rebase(rule.sandbox_glob))
            yield from (f"{rule.tool}({pattern})" for pattern in globs)
            # Neither of these depends on the workspace.
            yield from [rule.text] if rule.sandbox_glob.startswith(("/", "~", "**/")) else ()
        else:
            yield rule.text


def warnings(permissions: Permissions) -> Iterator[str]:
    for rule in (*permissions.deny, *permissions.ask, *permissions.allow):
        if rule.looks_absolute:
            yield (
                f"{rule.text} starts at the workspace, since it has one leading slash\n"
                f"for an absolute path write //, as in {rule.tool}(/{rule.specifier})"
            )

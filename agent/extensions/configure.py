"""Builds the agent's policy. Every way in starts here: run, chat, a resumed run, a batch's task and `sandbox mcp`."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sandbox.audit import run_state, runs
from sandbox.policy import profiles, trust
from sandbox.policy.agent_tables import AgentSettings
from sandbox.policy.extension_tables import GUARD_EVENTS, Hook
from sandbox.policy.files import Layer
from sandbox.policy.layers import FLAGS, WORKSPACE_FILE, combine, extended, named_layer, user_file
from sandbox.policy.models import Policy
from sandbox.policy.saved_policy import DENIALS, SavedPolicy
from sandbox.policy.system_policy import SystemPolicy
from sandbox.util import paths
from sandbox.util.errors import PolicyError, SandboxError

from ..core.conversation import Conversation
from ..core.provenance import Provenance
from ..environment import current_taint
from ..model import check_key_stays_out, server_url, without_credentials
from ..permissions import settings
from ..permissions.evaluate import Permissions
from ..permissions.rules import EDITORS, READERS
from ..permissions.settings import Notify
from . import claude, claude_servers
from .hooks import claude_hooks, matching, processes

if TYPE_CHECKING:
    from sandbox.cli.options import PolicyOptions

_DEFAULT = Layer("the agent's default", {"filesystem": {"review": True}})
_FIRST_API: dict[tuple[str, ...], Any] = {("agent", "api"): "responses"}  # Of a run that saved none.


def for_conversation(
    options: "PolicyOptions", notify: Notify, resume: str | None, announce: Notify
) -> tuple[Policy, Provenance]:
    """For run and chat: the config, over Claude Code's files and the saved answers. Changes are held by default.

    `announce` is told how the policy differs from that of the run `resume`.
    """
    workspace, (discovered, given) = options.workspace, options.split_layers()
    saved, earlier = _load(resume, workspace) if resume else (None, None)
    named = _config_layers(given)
    names = _file_names(named)
    if earlier:
        others = (name for name in earlier.named_files if name not in names and os.path.isfile(name))
        named, names = [*(named_layer(Path(name)) for name in others), *named], (*earlier.named_files, *names)
    found = _claude_layers(workspace, options.cwd, notify, servers=True) if options.discover else []
    skipped = combine([*discovered, *named]).agent.skip_hooks
    hooks = claude_hooks.find_layers(workspace, skipped, notify, announce) if options.discover else []
    found += hooks
    provenance = Provenance(
        discover=options.discover,
        user_files=options.discover and (not earlier or earlier.user_files),
        named_files=tuple(dict.fromkeys(names)),
        config=combine([_DEFAULT, *found, *discovered, *named]),
        project_servers=_project_servers(workspace, [*found, *discovered]),
        claude_hooks=_only_in(hooks, [*discovered, *named]),
    )
    policy = combine([_DEFAULT, *found, *options.layers])
    host_hooks = _user_hooks(options.layers)
    if saved and earlier:
        host_hooks += saved.hooks
        policy, provenance = _resume(saved, earlier, workspace, provenance, given, announce)
    elif resume:
        recorded = SavedPolicy.from_start_event(runs.start_event(resume))
        policy = _from_audit_log(resume, recorded, workspace, policy, provenance.config, given, announce)
        if recorded:
            provenance = _with_earlier_hooks(provenance, Provenance(), recorded, policy)
    if resume:
        options.check_env_files(policy)
    if options.discover:
        claude_hooks.check_other_folders(options.cwd, [workspace], policy, notify)
    if provenance.user_files:
        claude_servers.name_own_servers(workspace, policy.mcp, notify)
        folders = claude.skill_folders(workspace, current_taint(policy, workspace), notify)
        folders = [path for path in folders if not earlier or path in earlier.skill_folders]
        added = tuple(path for path in folders if path not in policy.filesystem.read)
        policy = extended(policy, {"filesystem": {"read": added}})
        provenance = provenance.model_copy(update={"skill_folders": added})
    return _finish(policy, provenance, workspace, host_hooks, notify)


def unattended(
    options: "PolicyOptions",
    notify: Notify,
    policy: Policy,
    folder: Path,
    rebase: Callable[[str], Iterable[str]] = lambda _: (),
    events: Collection[str] = GUARD_EVENTS,
) -> tuple[Policy, Provenance]:
    """For a batch's task and `sandbox mcp`: `policy`, with only what restricts in Claude Code's files.

    A task's `folder` may lie below the workspace. `rebase` gives a path of the workspace's as seen from there.
    `events` are those that can occur, and at which a hook can refuse something.
    """
    root, (discovered, given) = options.workspace, options.split_layers()
    places = {folder: folder, root: options.cwd} if options.discover else {}
    skipped = options.policy.agent.skip_hooks
    hooks = {place: claude_hooks.find_layers(place, skipped, notify, notify, events) for place in places}
    denials = {
        place: [_denials(layer) for layer in _claude_layers(place, cwd, notify, servers=False)] + hooks[place]
        for place, cwd in places.items()
    }
    outer, own = denials.get(root, []), denials.get(folder, [])
    root_rules = combine([*outer, *options.layers, _denials(SystemPolicy.load().layer)]).permissions
    rebased = {
        kind: tuple(settings.rebase_rules(getattr(root_rules, kind), rebase)) for kind in ("deny", "ask")
    }
    # A rule for any depth, such as Edit(infra), may cover the task's folder itself.
    asks = Permissions.of(root_rules, str(root)).ask if folder != root else ()
    by_path = (rule for rule in asks if rule.specifier and rule.tool in (*READERS, *EDITORS))
    rebased["ask"] += tuple(f"{rule.tool}(./**)" for rule in by_path if rule.matches_path(str(folder)))
    outer_hooks = combine(outer).hooks.model_dump(exclude_unset=True)
    for tables in ({"permissions": rebased, "hooks": outer_hooks}, *(layer.tables for layer in own)):
        policy = extended(policy, tables)
    for cwd in places.values():
        claude_hooks.check_other_folders(cwd, [root, folder], policy, notify, events)
    named = _config_layers(given)
    provenance = Provenance(
        discover=options.discover,
        user_files=False,
        named_files=_file_names(named),
        config=combine([_DEFAULT, *own, *discovered, *named]),
        project_servers=_project_servers(root, discovered),
        guard_hooks=guard_hooks(policy, dict(options.policy.hooks)),
        claude_hooks=_only_in([*outer, *own], options.layers),
        batch_root=str(root),
    )
    return _finish(
        settings.compile_denials(policy, folder), provenance, folder, _user_hooks(options.layers), notify
    )


def guard_hooks(policy: Policy, approving: Mapping[str, Sequence[Hook]]) -> tuple[str, ...]:
    """The commands of the hooks that may only refuse a call: all but the `approving` ones of each event."""
    return _commands(
        hook
        for event in ("PreToolUse", "PermissionRequest")
        for hook in getattr(policy.hooks, event)
        if hook not in approving.get(event, ())
    )


def to_json(policy: Policy, provenance: Provenance) -> dict[str, Any]:
    """What a conversation stores, for `for_conversation` to resume from."""
    return SavedPolicy.of(policy, provenance.config).to_json() | {"provenance": provenance.model_dump()}


def began_without_config(run: str) -> bool:
    _, provenance = _load(run, None)
    return provenance is not None and not provenance.discover


def _load(run: str, workspace: Path | None) -> tuple[SavedPolicy, Provenance] | tuple[None, None]:
    conversation = Conversation.load(run)
    if run_state.is_live(run):
        raise SandboxError(f"run {run} is still going on")
    if workspace and conversation.workspace != str(workspace):
        raise SandboxError(f"run {run} belongs to another workspace\nadd: -C {conversation.workspace}")
    if conversation.version == 1:
        return None, None
    try:
        data = conversation.state["policy"]
        return SavedPolicy.from_json(data), Provenance(**data["provenance"])
    except (KeyError, TypeError, ValueError, AttributeError):
        raise SandboxError(f"the policy saved with run {run} is damaged; start a new run") from None


def _resume(
    saved: SavedPolicy,
    earlier: Provenance,
    workspace: Path,
    now: Provenance,
    given: Sequence[Layer],
    announce: Notify,
) -> tuple[Policy, Provenance]:
    if earlier.discover and not now.discover:
        announce("--no-config does not take away what the config gave the earlier run")
    # The skills' grants are worked out again, as one may have become a symlink.
    key = ("filesystem", "read")
    reads = [path for path in saved.settings.get(key, ()) if path not in earlier.skill_folders]
    saved = replace(saved, settings=_FIRST_API | saved.settings | {key: reads})
    policy = saved.resume(str(workspace), now.config, given, announce)
    check_key_stays_out(_earlier_agent(saved), policy, os.environ)
    # The user may have revoked the project's trust since.
    servers = tuple(name for name in earlier.project_servers if name in now.project_servers)
    kept = {"project_servers": servers, "batch_root": earlier.batch_root}
    return policy, _with_earlier_hooks(now.model_copy(update=kept), earlier, saved, policy)


def _earlier_agent(saved: SavedPolicy) -> AgentSettings:
    keys = (("agent", "api"), ("agent", "api_key_env"))
    return AgentSettings(**{key[1]: saved.settings[key] for key in keys if key in saved.settings})


def _with_earlier_hooks(
    now: Provenance, earlier: Provenance, saved: SavedPolicy, policy: Policy
) -> Provenance:
    """A hook of the earlier run may approve no more than it did, and one that is new may approve nothing."""
    lists = {key[1]: value for key, value in saved.settings.items() if key[0] == "hooks"}
    gained = guard_hooks(policy, {event: [Hook(**hook) for hook in lists[event]] for event in lists})
    from_claude = tuple(line for line in now.claude_hooks if line not in _commands(saved.hooks))
    return now.model_copy(
        update={
            "guard_hooks": earlier.guard_hooks + gained,
            "claude_hooks": earlier.claude_hooks + from_claude,
        }
    )


def _from_audit_log(
    run: str,
    saved: SavedPolicy | None,
    workspace: Path,
    fresh: Policy,
    config: Policy,
    given: Sequence[Layer],
    announce: Notify,
) -> Policy:
    """The policy for a conversation of format 1, which has none of its own."""
    system_policy = SystemPolicy.load()
    now = system_policy.apply(fresh, workspace).agent
    url = without_credentials(server_url(AgentSettings() if now.api == "anthropic" else now, os.environ))
    if not saved:
        announce(
            f"the policy of run {run} is not on record, so only today's config and flags apply\n"
            f"the conversation goes to {without_credentials(server_url(now, os.environ))}"
        )
        return fresh
    urls = {}
    # The log has only a URL's origin, and nothing of a server that a variable named.
    for name, current, usual_path in (("base_url", url, "/v1"), ("tavily_url", now.tavily_url, "")):
        origin = saved.settings.get(("agent", name))
        if origin:
            urls["agent", name] = current if f"{current}/".startswith(f"{origin}/") else origin + usual_path
    saved = replace(saved, settings=_FIRST_API | saved.settings)
    policy = replace(saved, settings={("agent", "base_url"): url} | saved.settings | urls).resume(
        str(workspace), config, given, announce
    )
    check_key_stays_out(_earlier_agent(saved), policy, os.environ)
    if policy.agent.base_url and not any("base_url" in layer.tables.get("agent", {}) for layer in given):
        announce(
            f"the record of run {run} does not have its server's whole URL, so this goes to {policy.agent.base_url}\n"
            "to name another: --base-url URL"
        )
    return policy


def _finish(
    policy: Policy, provenance: Provenance, workspace: Path, host_hooks: Sequence[Hook], notify: Notify
) -> tuple[Policy, Provenance]:
    """Check the hooks before any sandbox starts, and protect the trusted scripts of hooks and servers."""
    bounded = SystemPolicy.load().apply(policy, workspace)
    if "api_key_env" in provenance.config.agent.model_fields_set:  # --api may have put another in its place.
        check_key_stays_out(provenance.config.agent, bounded, os.environ)
    taint, scripts = current_taint(policy, workspace, provenance.batch_root), []
    matching.check(bounded, notify)
    for hook in _all_hooks(bounded):
        if hook.host and hook not in host_hooks:
            raise PolicyError(f"the hook {hook.line!r} asks to run on the host, which only {user_file()} may")
        if hook.host:
            scripts += processes.trusted_scripts(
                hook, taint, {**os.environ, "CLAUDE_PROJECT_DIR": str(workspace)}
            )
    words = (os.path.expandvars(word) for server in policy.mcp.values() for word in server.command)
    scripts += filter(trust.is_vouched_for, (os.path.realpath(workspace / word) for word in words))
    # Otherwise the sandbox could swap a script between the check of its hash and its start (TOCTOU).
    return extended(policy, {"filesystem": {"protect": tuple(scripts)}}) if scripts else policy, provenance


def _config_layers(given: Iterable[Layer]) -> list[Layer]:
    """Those of --config. The profiles of -p count as flags."""
    return [layer for layer in given if not layer.source.startswith((FLAGS, profiles.SOURCE))]


def _file_names(named: Iterable[Layer]) -> tuple[str, ...]:
    """The files of --config that a resumed run can read again, unlike /dev/stdin."""
    names = (os.path.abspath(layer.source) for layer in named)
    return tuple(name for name in names if not name.startswith(("/dev/std", "/dev/fd/", "/proc/")))


def _claude_layers(workspace: Path, cwd: Path, notify: Notify, *, servers: bool) -> list[Layer]:
    claude.name_unread_settings(notify)
    return [
        *settings.find_layers(workspace, notify, cwd),
        *claude.find_layers(workspace, notify, servers=servers),
        *settings.other_layers(workspace, cwd, notify),
    ]


def _denials(layer: Layer) -> Layer:
    tables: dict[str, dict[str, Any]] = {}
    for table, key in DENIALS:
        if value := layer.tables.get(table, {}).get(key):
            tables.setdefault(table, {})[key] = value
    return Layer(layer.source, tables)


def _project_servers(workspace: Path, layers: Iterable[Layer]) -> tuple[str, ...]:
    """Only a trusted file of the workspace's can have an [mcp] table."""
    sources = {str(workspace / name) for name in (WORKSPACE_FILE, claude.SERVERS_FILE)}
    return tuple(name for layer in layers if layer.source in sources for name in layer.tables.get("mcp", ()))


def _user_hooks(layers: Iterable[Layer]) -> list[Hook]:
    own = combine(layer for layer in layers if layer.source in (str(paths.baseline()), str(user_file())))
    return _all_hooks(own)


def _all_hooks(policy: Policy) -> list[Hook]:
    return [hook for _, listed in policy.hooks for hook in listed]


def _only_in(layers: Iterable[Layer], others: Iterable[Layer]) -> tuple[str, ...]:
    """The commands of the hooks that `layers` have, and `others` do not."""
    excluded = _commands(_all_hooks(combine(others)))
    return tuple(line for line in _commands(_all_hooks(combine(layers))) if line not in excluded)


def _commands(listed: Iterable[Hook]) -> tuple[str, ...]:
    return tuple(hook.line for hook in listed)

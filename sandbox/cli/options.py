"""The options that choose a policy, shared by every command that starts or describes a sandbox."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args

from sandbox.audit import runs
from sandbox.cli.parameters import Option, with_signature
from sandbox.cli.status import StatusFile
from sandbox.discovery import env_file_trust
from sandbox.filesystem import git
from sandbox.filesystem.grants import real_workspace
from sandbox.policy import env_files, profiles
from sandbox.policy.files import Layer
from sandbox.policy.layers import FLAGS, WORKSPACE_FILE, combine, load
from sandbox.policy.models import BackendName, Policy
from sandbox.policy.project import can_be_top, holding, ignore
from sandbox.policy.system_policy import CeilingError
from sandbox.util.errors import PolicyError, SandboxError
from sandbox.util.text import say

Workspace = Annotated[str, Option("-C", "--workspace", metavar="DIR", help="The project's folder.")]
Resume = Annotated[
    str | None,
    Option(
        metavar="RUN",
        autocompletion=runs.complete_run,
        help="Go on from this run's held changes, under its policy.",
    ),
]
Many = list[str] | None
_STARTING_COMMANDS = ("exec", "shell", "up", "run", "chat", "mcp", "batch")


class PolicyOptions(NamedTuple):
    """The parsed options, and the policy that they and the config files add up to."""

    workspace: Path
    layers: list[Layer]
    policy: Policy  # The system policy is applied later, by `Session`.
    ask: bool
    quiet: bool
    dry_run: bool
    status_file: str | None
    discover: bool  # Whether config files that were not named may be read.
    cwd: Path  # Where commands start: the workspace, or with --project a folder in it.
    discovered: list[Layer]  # The layers that come from such files.
    # The variables that each --env-file sets.
    env_files: Mapping[Path, Iterable[str]] = {}

    def split_layers(self) -> tuple[list[Layer], list[Layer]]:
        """The layers that were discovered, and those that the user gave with this command."""
        found = set(map(id, self.discovered))
        return self.discovered, [layer for layer in self.layers if id(layer) not in found]

    def check_env_files(self, policy: Policy) -> None:
        """Raises if one needs trust. A resumed run is checked again, since it brings profiles of its own."""
        for path, variables in self.env_files.items():
            env_file_trust.check(path, variables, policy, self.workspace)


def _complete_backend(incomplete: str) -> list[str]:
    return [name for name in get_args(BackendName) if name.startswith(incomplete.lower())]


def _parse_options(
    profile: Annotated[
        Many,
        Option(
            "-p",
            "--profile",
            metavar="NAME",
            autocompletion=profiles.complete,
            help="Add a profile, such as claude.",
        ),
    ] = None,
    workspace: Workspace = ".",
    project: Annotated[
        bool | None,
        Option("--project/--no-project", help="Make the project's top the workspace, or only this folder."),
    ] = None,
    read: Annotated[Many, Option(metavar="PATH", help="Allow reading this path.")] = None,
    write: Annotated[Many, Option(metavar="PATH", help="Allow writing this path, even if protected.")] = None,
    hide: Annotated[Many, Option(metavar="GLOB", help="Hide the matching paths.")] = None,
    read_only: Annotated[bool, Option("--read-only", help="Make the workspace read-only.")] = False,
    review: Annotated[
        bool | None, Option("--review/--in-place", help="Hold changes until you apply them, or do not.")
    ] = None,
    keep_home: Annotated[bool, Option("--keep-home", help="Keep this workspace's private home.")] = False,
    host_caches: Annotated[
        bool, Option("--host-caches", help="Use your package caches, without changing them.")
    ] = False,
    allow: Annotated[Many, Option(metavar="RULE", help="Allow [METHOD ]HOST[:PORT][/PATH-GLOB].")] = None,
    deny: Annotated[Many, Option(metavar="RULE", help="Refuse this, whatever is allowed.")] = None,
    observe: Annotated[
        bool | None, Option("--observe/--no-observe", help="Let through what no rule allows, and mark it.")
    ] = None,
    tunnel: Annotated[Many, Option(metavar="HOST", help="Do not intercept an allowed host's TLS.")] = None,
    secret: Annotated[
        Many,
        Option(metavar="VARIABLE@HOST", help="Inject a secret for HOST; the sandbox sees a placeholder."),
    ] = None,
    secret_in_url: Annotated[
        Many, Option(metavar="VARIABLE", help="Inject this secret into paths and queries too.")
    ] = None,
    publish: Annotated[
        Many, Option(metavar="[HOST_PORT:]PORT", help="Publish a port on the host's loopback.")
    ] = None,
    ask: Annotated[bool, Option("--ask", help="Ask on the terminal about unlisted hosts.")] = False,
    resolve: Annotated[Many, Option(metavar="NAME=ADDRESS", help="Resolve NAME to ADDRESS.")] = None,
    upstream_ca: Annotated[
        str | None, Option(metavar="FILE", help="Also trust these CA certificates.")
    ] = None,
    capture: Annotated[
        str | None, Option(metavar="FILE", help="Save the traffic as mitmproxy flows, or as HAR for *.har.")
    ] = None,
    addon: Annotated[Many, Option(metavar="FILE", help="Run a mitmproxy addon on allowed requests.")] = None,
    debug_proxy: Annotated[bool, Option("--debug-proxy", help="Print what the proxy does.")] = False,
    socket: Annotated[Many, Option(metavar="PATH", help="Allow a unix socket of the host.")] = None,
    env: Annotated[
        Many, Option("-e", "--env", metavar="NAME[=VALUE]", help="Pass or set a variable.")
    ] = None,
    env_file: Annotated[Many, Option(metavar="FILE", help="Set the variables of a dotenv file.")] = None,
    label: Annotated[Many, Option(metavar="KEY=VALUE", help="Tag the run in its record.")] = None,
    trace: Annotated[
        bool, Option("--trace", help="Record each program that starts, and each refused file access.")
    ] = False,
    timeout: Annotated[str | None, Option(metavar="TIME", help="Stop after this long: 90, 5m.")] = None,
    memory: Annotated[str | None, Option(metavar="SIZE", help="Memory for all processes: 2G.")] = None,
    pids: Annotated[str | None, Option(metavar="N", help="Processes and threads at once.")] = None,
    cpus: Annotated[str | None, Option(metavar="N", help="CPU limit, in cores.")] = None,
    disk: Annotated[
        str | None, Option(metavar="SIZE", help="Space for /tmp, home and held changes: 5G.")
    ] = None,
    backend: Annotated[
        str | None,
        Option(
            metavar="NAME",
            autocompletion=_complete_backend,
            help="auto, bubblewrap, gvisor, seatbelt or docker.",
        ),
    ] = None,
    image: Annotated[
        str | None, Option("--image", metavar="IMAGE", help="Run this image's programs.")
    ] = None,
    writable_root: Annotated[
        bool, Option("--writable-root", help="Let root change the image's files, in a private layer.")
    ] = False,
    workspace_at: Annotated[
        str | None, Option(metavar="PATH", help="Show the workspace at this path: /app.")
    ] = None,
    user: Annotated[str | None, Option(metavar="NAME", help="Run commands as this user.")] = None,
    config: Annotated[str | None, Option(metavar="FILE", help="Read this config file too.")] = None,
    no_config: Annotated[bool, Option("--no-config", help="Skip your and the project's config.")] = False,
    status_file: Annotated[str | None, Option(metavar="FILE", help="Write the outcome as JSON.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan and run nothing.")] = False,
    quiet: Annotated[bool, Option("-q", "--quiet", help="Leave out notices, but not warnings.")] = False,
) -> PolicyOptions:
    if image is not None and not image.strip():  # As from an unset variable. The host's programs would run.
        raise PolicyError("--image is empty")
    secrets: dict[str, list[str]] = {}
    for variable, host in _pairs("secret", "VARIABLE@HOST", "@", secret):
        secrets.setdefault(variable, []).append(host)
    passed = [item for item in env or () if "=" not in item]
    files = {path: env_files.read(path) for path in (Path(name).expanduser() for name in env_file or ())}
    from_files = {name: file[name] for file in files.values() for name in file if name not in passed}
    flags = {
        "profiles": profile,
        "backend": backend,
        "image": image,
        "user": user,
        "filesystem": {
            "project": project,
            "read": read,
            "write": write,
            "hide": hide,
            "sockets": socket,
            "read_only": read_only or None,
            "review": review,
            "keep_home": keep_home or None,
            "host_caches": host_caches or None,
            "writable_root": writable_root or None,
            "workspace_at": workspace_at,
        },
        "network": {
            "allow": allow,
            "deny": deny,
            "observe": observe,
            "tunnel": tunnel,
            "publish": publish,
            "resolve": dict(_pairs("resolve", "NAME=ADDRESS", "=", resolve)),
            "upstream_ca": upstream_ca,
            "secrets_in_url": secret_in_url,
            "capture": capture,
            "addons": addon,
            "debug": debug_proxy or None,
        },
        "secrets": secrets,
        "env": {
            "keep": passed or None,
            "set": from_files | dict(item.split("=", 1) for item in env or () if "=" in item),
        },
        "limits": {"timeout": timeout, "memory": memory, "pids": pids, "cpus": cpus, "disk": disk},
        "audit": {"labels": dict(_pairs("label", "KEY=VALUE", "=", label)), "trace": trace or None},
    }
    cwd, notify = real_workspace(workspace), ignore if quiet else say
    found = load(
        cwd,
        Path(config).expanduser() if config else None,
        Layer.of(FLAGS, _without_unset(flags)),
        discover=not no_config,
        notify=notify,
    )
    if (
        project
        and found.workspace == cwd
        and not any(holding(name, cwd) for name in (".git", WORKSPACE_FILE))
    ):
        notify(
            f"no project holds {cwd}, so that is the workspace\nto mark a project's top, run there: sandbox init"
        )
    policy = combine(found.layers)
    top = git.enclosing_checkout(str(found.workspace)) if policy.programs and project is None else None
    if top and top != str(found.workspace) and can_be_top(top):
        # An agent would make a repository of its own here.
        notify(
            f"the repository is in {top}, above the workspace, so it is out of reach\nto work in all of it: --project"
        )
    if any(name.strip() not in policy.secrets for name in secret_in_url or ()):
        raise PolicyError("--secret-in-url takes the name of a variable that --secret or [secrets] gives")
    options = PolicyOptions(
        found.workspace,
        found.layers,
        policy,
        ask,
        quiet,
        dry_run,
        status_file,
        discover=not no_config,
        cwd=cwd,
        discovered=found.discovered,
        env_files=files,
    )
    options.check_env_files(policy)
    return options


SHARED_OPTIONS = inspect.signature(_parse_options).parameters


def _project_of_run(name: str, workspace: str) -> bool | None:
    """Whether a run that is to be resumed had --project, if that decides whether this one has its workspace."""
    with suppress(SandboxError, KeyError, TypeError):  # The command meets it again, and reports it.
        start = runs.start_event(runs.find(name, cwd := real_workspace(workspace)))
        had = start["policy"]["filesystem"].get("project") is True
        return (
            had
            if (cwd.is_relative_to(start["workspace"]) if had else str(cwd) == start["workspace"])
            else None
        )
    return None


def _pairs(option: str, syntax: str, separator: str, values: Many) -> list[tuple[str, str]]:
    parts = [value.partition(separator) for value in values or ()]
    if not all(left and right for left, _, right in parts):
        # Do not echo the value: it may be the secret itself.
        raise PolicyError(f"--{option} takes {syntax}")
    return [(left, right) for left, _, right in parts]


def _without_unset(tables: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: _without_unset(value) if isinstance(value, dict) else value for key, value in tables.items()}
    return {key: value for key, value in kept.items() if value is not None and value != {}}


def _record_refusal(
    command: str, options: PolicyOptions, arguments: Mapping[str, Any], error: CeilingError
) -> None:
    from sandbox.runtime import refusals
    from sandbox.runtime.named import NamedSandbox
    from sandbox.runtime.run_config import RunConfig

    task = [" ".join(arguments["task"])[:2000]] if "task" in arguments else []
    words, joined = tuple(arguments.get("argv") or (command, *task)), arguments.get("inside")
    config = RunConfig(options.policy, options.workspace, words, cwd=options.cwd, name=arguments.get("name"))
    if joined:  # The workspace, the labels and the collectors are that sandbox's.
        with suppress(SandboxError):
            its_own = NamedSandbox(joined).load().run_config()
            policy = options.policy.model_copy(update={"audit": its_own.policy.audit})
            config = replace(its_own, policy=policy, command=words)
    refusals.record(config, error)


def with_policy[T](command: Callable[..., T]) -> Callable[..., T]:
    """Replace a command's `PolicyOptions` parameter with the shared options, and pass it their parsed form."""
    shared, name = SHARED_OPTIONS, command.__module__.rpartition(".")[2]
    declared = inspect.signature(command).parameters
    [target] = [name for name in declared if declared[name].annotation is PolicyOptions]
    own = [declared[name] for name in declared if name != target]

    def wrapper(**arguments: Any) -> T:
        options = {name: arguments.pop(name) for name in shared}
        if options["project"] is None and arguments.get("resume") is not None:
            options["project"] = _project_of_run(arguments["resume"], options["workspace"])
        try:
            parsed = _parse_options(**options)
            try:
                return command(**{target: parsed}, **arguments)
            except CeilingError as error:
                if name in _STARTING_COMMANDS and not parsed.dry_run:
                    _record_refusal(name, parsed, arguments, error)
                raise
        except SandboxError as error:
            if options["status_file"]:
                StatusFile(options["status_file"]).failed(str(error))
            raise

    return with_signature(wrapper, command, [*own, *shared.values()])

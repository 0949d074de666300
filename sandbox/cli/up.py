"""`sandbox up`: start a named sandbox in the background, or a stopped one again."""

from contextlib import closing
from dataclasses import replace

from sandbox.cli.exec import print_plan
from sandbox.cli.names import Name, with_name
from sandbox.cli.options import PolicyOptions, Resume, with_policy
from sandbox.cli.parameters import Invocation
from sandbox.cli.status import StatusFile
from sandbox.discovery import env_file_trust
from sandbox.policy import profiles
from sandbox.policy.files import Layer
from sandbox.policy.layers import combine, without_switch
from sandbox.runtime import lifecycle
from sandbox.runtime.client import Connection
from sandbox.runtime.named import NamedSandbox, SandboxState
from sandbox.runtime.session import Session
from sandbox.util import progress
from sandbox.util.errors import PolicyError
from sandbox.util.text import say


@with_name((), reads_config=False)
@with_policy
def command(invocation: Invocation, name: Name, options: PolicyOptions, resume: Resume = None) -> int:
    """Start a sandbox in the background, for `exec --in`, `shell --in`, `run --in` and `chat --in`.

    A stopped one starts again with its workspace, policy, home and held changes, and with any flags added.
    --timeout limits each command.
    """
    if options.dry_run:
        return describe(name, options, resume)
    status = StatusFile(options.status_file) if options.status_file else None
    with closing(start(name, options, resume, ("up", name), tied=False)) as connection:
        announce(connection, options.quiet)
    if status:
        run = {key: connection.greeting[key] for key in ("run", "backend")}
        status.write(**run, exit_code=0, signal=None, timed_out=False, error=None, blocked=[])
    return 0


def start(
    name: str, options: PolicyOptions, resume: str | None, argv: tuple[str, ...], *, tied: bool
) -> Connection:
    with progress.showing(not options.quiet):
        return lifecycle.start(name, lambda earlier: _state(name, options, resume, earlier), argv, tied=tied)


def describe(name: str, options: PolicyOptions, resume: str | None) -> int:
    named = NamedSandbox(name)
    state = _state(name, options, resume, named.load() if named.exists() else None)
    print_plan(Session(state.run_config(), named.home(state)))
    return 0


def announce(connection: Connection, quiet: bool) -> None:
    if not quiet:
        name, workspace = connection.greeting["name"], connection.greeting["workspace"]
        for notice in connection.greeting["notices"]:
            say(notice)
        held = ", with its changes held for review" * connection.greeting["review"]
        say(f"{name} is running in {workspace}{held}\nto use it: sandbox shell --in {name}")


def _without_kept_home(layer: Layer) -> Layer:
    """The sandbox has a home already, which a profile must not swap for the project's."""
    files = dict(layer.tables.get("filesystem", {}))
    if not (layer.source.startswith(profiles.SOURCE) and files.pop("keep_home", False)):
        return layer
    return Layer(layer.source, {**layer.tables, "filesystem": files})


def _state(
    name: str, options: PolicyOptions, resume: str | None, earlier: SandboxState | None
) -> SandboxState:
    discovered, given = options.split_layers()
    config, workspace = combine(discovered), str(options.workspace)
    if earlier and resume is not None:
        raise PolicyError(
            f"{name} goes on from its own changes, so it takes no --resume; choose another name"
        )
    if earlier and earlier.workspace == workspace:
        # The workspace is settled, and was passed on as if by a flag.
        given = [_without_kept_home(without_switch(layer)) for layer in given]
        state = lifecycle.resumed(
            earlier, config, given, skips_config=earlier.discover and not options.discover
        )
        options.check_env_files(state.saved.policy)
        env_file_trust.check_stored(earlier.saved.policy, state.saved.policy, combine(given).env)
        return replace(state, ask=earlier.ask or options.ask)
    run, policy = None, options.policy
    if resume is not None:
        from sandbox.cli.resume import resumed

        run, policy = resumed(resume, options)
    saved = lifecycle.saved(policy, config)
    return SandboxState(name, workspace, str(options.cwd), saved, run, options.discover, options.ask)

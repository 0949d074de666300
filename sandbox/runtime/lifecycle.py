"""Starts, joins, stops, forks and removes named sandboxes. Each starts with the environment of its caller."""

import os
import shutil
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from sandbox.audit import runs
from sandbox.filesystem import leftovers
from sandbox.filesystem.kept_home import KeptHome
from sandbox.policy.agent_tables import AgentTables
from sandbox.policy.files import Layer
from sandbox.policy.layers import load_policy
from sandbox.policy.models import Policy
from sandbox.policy.saved_policy import SavedPolicy
from sandbox.policy.system_policy import SystemPolicy
from sandbox.policy.updates import Update
from sandbox.review import store
from sandbox.review.store import ChangeStore
from sandbox.runtime import protocol
from sandbox.runtime.client import GREETING_SECONDS, Connection
from sandbox.runtime.named import NamedSandbox, SandboxState
from sandbox.util import fork as helpers
from sandbox.util import names, paths, progress
from sandbox.util.errors import PolicyError, SandboxError
from sandbox.util.files import remove_tree
from sandbox.util.imports import python_arguments
from sandbox.util.text import listing, say

_OWNER = "from sandbox.runtime.owner.process import main; main()"


def saved(policy: Policy, config: Policy | None = None) -> SavedPolicy:
    """Without the agent's tables, which belong to each agent that joins."""
    own, from_files = (
        Policy(**each.model_dump(exclude={*AgentTables.model_fields}, exclude_unset=True))
        for each in (policy, config or Policy())
    )
    return SavedPolicy.of(own, from_files, whole=True)


def resumed(state: SandboxState, config: Policy | None = None, flags: Sequence[Layer] = ()) -> SandboxState:
    """With the restrictions that the config has gained, and then the flags."""
    config = saved(config or (load_policy(state.workspace) if state.discover else Policy())).policy
    return replace(state, saved=saved(state.saved.resume(state.workspace, config, flags, say), config))


def start(
    name: str, choose: Callable[[SandboxState | None], SandboxState], command: Sequence[str], *, tied: bool
) -> Connection:
    """`choose` is given the state of a stopped sandbox of that name. A `tied` one ends with this process."""
    named = NamedSandbox(name)
    with named.changing():
        named.require_stopped()
        earlier = named.load() if named.exists() else None
        state = choose(earlier)
        if earlier:
            _check_restart(earlier, state)
        with _removed_on_failure(named) if not earlier else ExitStack():
            return _launch(state, command, tied)


def join(name: str) -> Connection:
    stream = NamedSandbox(name).connect()
    stream.settimeout(GREETING_SECONDS)
    return Connection.over(stream, name)


def update(name: str, change: Update) -> list[str]:
    """Returns warnings. A stopped sandbox has the change on record from its next start."""
    named = NamedSandbox(name).require()
    with named.changing():
        if named.is_running():
            with closing(join(name)) as connection:
                return list(connection.call("update", **vars(change)).result())
        state = named.load()
        policy = change.applied_to(state.saved.policy, Path(state.workspace), state.config_denials)
        named.save(replace(state, saved=state.saved.with_policy(policy)))
        return list(change.warnings(policy, state.name))


def stop(name: str) -> SandboxState:
    """Returns once nothing of it runs. Its state then has the messages that nobody has seen."""
    named = NamedSandbox(name).require()
    with named.changing():
        _stop(named)
        if (state := named.load()).messages:
            named.save(replace(state, messages=[]))
        return state


def remove(name: str, *, force: bool) -> None:
    named = NamedSandbox(name)
    with named.changing():
        if not (force and named.folder.exists()):
            state = named.load()
            _require_nothing_held(state)
            _stop(named)
            _require_nothing_held(state := named.load())
            for message in (*state.messages, *_rescue_home(named, state)):
                say(message)
        else:
            _stop(named)
            if (run := names.run_of(name)) and _holds_changes(run):
                store.remove(run, even_if_damaged=True)
        _delete(named)


def fork(source: str | Connection, name: str, *, tied: bool) -> Connection:
    """Start a copy of a sandbox under review, with its policy, held changes and home."""
    named = NamedSandbox(name)
    with named.changing(), ExitStack() as stack:
        if named.exists():
            raise SandboxError(
                f"there is a sandbox named {name} already; to free the name: sandbox rm {name}"
            )
        if isinstance(source, str):
            stack.enter_context((original := NamedSandbox(source).require()).changing())
            source = stack.enter_context(closing(join(source))) if original.is_running() else source
        state, home = _state_of(source)
        if not SystemPolicy.load().apply(state.saved.policy, Path(state.workspace)).filesystem.review:
            raise PolicyError(
                "only a sandbox under review can be forked, since two that work in place would share their files"
                + f"\nto put it under review: sandbox stop {state.name} && sandbox up {state.name} --review"
                * bool(state.name)
            )
        seed = ChangeStore(runs.new_id())
        copy = resumed(replace(_for_fork(state), name=name, run=seed.run, forked_from=state.run))
        with _removed_on_failure(named, seed):
            _delete(named)
            _copy_files(source, state, home, seed, named.home(copy))
            stack.close()
            return _launch(copy, ("fork", state.name or state.run or "", name), tied)


def _launch(state: SandboxState, command: Sequence[str], tied: bool) -> Connection:
    from sandbox.egress import ca

    request = {
        "ca": ca.create(state.name),  # Its modules would stay in the owner's memory.
        "state": state.to_json(),
        "command": list(command),
        "environ": dict(os.environ),
        "progress": progress.is_enabled(),
        "tied_to": os.getpid() if tied else None,
    }
    ours, theirs = socket.socketpair()
    with theirs, open(os.dup(2), "wb") as stderr:
        passed = [theirs.fileno(), stderr.fileno()]
        reap = helpers.start(None, [*python_arguments(_OWNER), *map(str, passed)], passed)
    pids: list[int] = []
    try:
        with suppress(BrokenPipeError):
            ours.sendall(protocol.encode(request))
        connection = Connection.over(ours, state.name, lambda message: pids.append(message["pid"]))
    except KeyboardInterrupt:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGINT)
        raise
    finally:
        reap()
    for warning in connection.greeting["warnings"]:
        say(warning)
    return connection


def _check_restart(earlier: SandboxState, state: SandboxState) -> None:
    name = earlier.name
    if state.workspace != earlier.workspace:
        raise SandboxError(
            f"the name {name} is taken by a stopped sandbox in {earlier.workspace}\n"
            f"choose another, or free it: sandbox rm {name}"
        )
    files = SystemPolicy.load().apply(state.saved.policy, Path(state.workspace)).filesystem
    if (not files.review or files.read_only) and earlier.run and _holds_changes(earlier.run):
        raise SandboxError(
            f"{name} holds changes, which cannot be seen in place or with a read-only workspace\n"
            f"first: sandbox apply {name}, or sandbox discard {name}"
        )
    for message in earlier.messages:
        say(f"when it last stopped: {message}")


def _stop(named: NamedSandbox) -> None:
    import psutil

    if named.is_running() and (pid := named.owner_pid()):
        with suppress(psutil.NoSuchProcess):
            owner = psutil.Process(pid)
            owner.terminate()
            owner.resume()
            while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.005)
    os.close(named.take_cleanup_lock())


def _holds_changes(run: str) -> bool:
    from sandbox.review.changes import Changes

    try:
        return ChangeStore(run).exists() and bool(Changes(run))
    except SandboxError:  # What cannot be read counts as held, so that nothing deletes it.
        return True


def _require_nothing_held(state: SandboxState) -> None:
    if state.run and _holds_changes(state.run):
        name = state.name
        raise SandboxError(
            f"{name} holds changes that have not been applied; `sandbox diff {name}` shows them\n"
            f"to keep them: sandbox stop {name} && sandbox apply {name}; to drop them: sandbox rm --force {name}"
        )


def _rescue_home(named: NamedSandbox, state: SandboxState) -> Iterator[str]:
    """Keep the work in its home, as at the end of any run. What tools keep there for themselves goes."""
    from sandbox.filesystem import quarantine
    from sandbox.runtime import post_run_scan

    if state.run and (kept := named.home(state)) and os.path.isdir(kept.files):
        home = os.path.realpath(paths.home())
        private = leftovers.PrivateFolders(state.run, home, {home: kept.files}, {}, [], {}, [], [()], 0)
        if rescued := leftovers.rescue(private).rescued:
            yield (
                f"its home is not the host's, and had: {listing(list(rescued), home)}\n"
                f"that was moved to {leftovers.rescue_folder(state.run)}"
            )
            found = quarantine.quarantine_new_metadata(quarantine.Baseline([], [], {}, [], {}), state.run)
            yield from post_run_scan.messages(found, state.workspace)


def _delete(named: NamedSandbox) -> None:
    (named.folder / names.STATE_FILE).unlink(missing_ok=True)
    remove_tree(named.folder)


@contextmanager
def _removed_on_failure(named: NamedSandbox, seed: ChangeStore | None = None) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with suppress(SandboxError, OSError):
            os.close(named.take_cleanup_lock())
            for each in (seed.holder(), seed) if seed else ():
                store.remove(each.run)
            _delete(named)
        raise


def _state_of(source: str | Connection) -> tuple[SandboxState, str | None]:
    """With the folder of the host that has its home."""
    if isinstance(source, str):
        named = NamedSandbox(source)
        os.close(named.take_cleanup_lock())
        state = named.load()
        kept = KeptHome.of(state.workspace) if state.saved.policy.filesystem.keep_home else named.home(state)
        return state, kept.files if kept else None
    greeting, policy = source.greeting, Policy(**source.call("policy").result()["requested"])
    if greeting["name"]:
        return NamedSandbox(greeting["name"]).load(), greeting["home_on_host"]
    state = SandboxState("", greeting["workspace"], greeting["cwd"], saved(policy), greeting["run"])
    return state, greeting["home_on_host"]


def _for_fork(state: SandboxState) -> SandboxState:
    settings = dict(state.saved.settings)
    settings.pop(("filesystem", "keep_home"), None)  # It gets a copy of that home.
    if ports := settings.pop(("network", "publish"), None):
        say(f"the fork does not publish {', '.join(map(str, ports))}, since the two cannot share a port")
    if shared := settings.get(("filesystem", "write")):
        say(f"both sandboxes write in place to {listing(shared, state.workspace)}")
    return replace(state, saved=replace(state.saved, settings=settings), messages=[], failure=None)


def _copy_files(
    source: str | Connection,
    state: SandboxState,
    home: str | None,
    seed: ChangeStore,
    new_home: KeptHome | None,
) -> None:
    from sandbox.review.copy_layer import copy_tree
    from sandbox.review.snapshot import copy_changes

    is_live = isinstance(source, Connection)
    with source.holding("freeze") if isinstance(source, Connection) else ExitStack():
        changes = ChangeStore(state.run or "")
        copy_changes(changes if is_live else changes.holder(), seed, is_live=is_live)
        if home and new_home and os.path.isdir(home):
            with store.explain_os_errors("copy the sandbox's home"):
                copy_tree(home, new_home.files, "copying the home")
                if os.path.isdir(layers := f"{os.path.dirname(home)}/layers"):
                    copy_tree(layers, new_home.layers, "copying the home", is_upper=True)
                with suppress(FileNotFoundError):
                    shutil.copy(f"{os.path.dirname(home)}/home.json", new_home.folder)
        if isinstance(source, Connection):
            source.call(
                "blocked"
            ).result()  # This raises if it has stopped meanwhile, which removes its layers.

"""Starts, joins, updates, stops and removes named sandboxes. Each starts with the environment of its caller."""

import os
import re
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from sandbox.audit import run_state, runs
from sandbox.filesystem import leftovers
from sandbox.policy.agent_tables import AgentTables
from sandbox.policy.files import Layer
from sandbox.policy.layers import combine, load
from sandbox.policy.models import Policy
from sandbox.policy.saved_policy import SavedPolicy
from sandbox.policy.system_policy import CeilingError, SystemPolicy
from sandbox.policy.updates import Update
from sandbox.review import store
from sandbox.review.store import ChangeStore
from sandbox.runtime import protocol
from sandbox.runtime.client import GREETING_SECONDS, Connection
from sandbox.runtime.named import NamedSandbox, SandboxState
from sandbox.util import fork as helpers
from sandbox.util import names, paths, progress
from sandbox.util.errors import SandboxError
from sandbox.util.imports import python_arguments
from sandbox.util.text import listing, say

_FORCE_SECONDS = 20
_OWNER = (
    "from sandbox.policy import light_models; light_models.in_use = True; "
    "from sandbox.runtime.owner.process import main; main()"
)
_WARM = "from sandbox.cli.forkserver.client import hand_over_owner; hand_over_owner()"


def saved(policy: Policy, config: Policy | None = None) -> SavedPolicy:
    """Without the agent's tables, which belong to each agent that joins."""
    own, from_files = (
        Policy(**each.model_dump(exclude={*AgentTables.model_fields}, exclude_unset=True))
        for each in (policy, config or Policy())
    )
    return SavedPolicy.of(own, from_files, whole=True)


def resumed(
    state: SandboxState,
    config: Policy | None = None,
    flags: Sequence[Layer] = (),
    *,
    skips_config: bool = False,
) -> SandboxState:
    """With the restrictions that the config has gained, and then the flags. `skips_config` is for this start only."""
    if skips_config:
        policy = replace(state.saved, config=None).resume(state.workspace, Policy(), flags, say)
        return replace(state, saved=state.saved.with_policy(saved(policy).policy))
    config = saved(config or combine(load(Path(state.workspace)).layers if state.discover else ())).policy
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
            with recording_refusal(state, command):
                state = _for_restart(earlier, state)
        with removed_on_failure(named) if not earlier else ExitStack():
            try:
                connection = launch(state, command, tied)
            except SandboxError as error:
                busy = re.match(r"cannot publish port (\d+)", str(error))
                if earlier and busy and int(busy[1]) in earlier.saved.policy.network.ports:
                    raise SandboxError(
                        f"{error}\nto start without it: sandbox update {name} --remove {busy[1]}"
                    ) from None
                raise
        return connection


def _secrets_of(run: str) -> set[str]:
    with suppress(SandboxError, OSError, KeyError, TypeError):
        return set(runs.start_event(run)["policy"]["secrets"])
    return set()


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
        with recording_refusal(state, ("update", name)):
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
            if state.saved.policy.filesystem.writable_root:
                say(f"what {name} wrote in its root is removed with it, and that includes its home")
        else:
            _stop(named, kill_after=_FORCE_SECONDS)
            if (run := names.run_of(name)) and _holds_changes(run):
                store.remove(run, even_if_damaged=True)
        named.delete()


def launch(state: SandboxState, command: Sequence[str], tied: bool) -> Connection:
    """Start an owner. The caller has the name's lock."""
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
        # Forks come by the dozen, so they start through the fork server, and share the memory of its imports.
        # An owner on its own takes less memory if it imports only what it needs.
        code = f"{_WARM}; {_OWNER}" if state.forked_from else _OWNER
        reap = helpers.start(None, [*python_arguments(code), *map(str, passed)], passed)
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
    earlier = state.forked_from or state.run
    if earlier and (lost := _secrets_of(earlier) - set(connection.greeting["secrets"])):
        say(f"not set here, so the sandbox no longer has: {', '.join(sorted(lost))}")
    return connection


def _for_restart(earlier: SandboxState, state: SandboxState) -> SandboxState:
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
    if (
        earlier.run
        and run_state.was_opened(earlier.run)
        and (kept := leftovers.rescue_folder(earlier.run)).exists()
    ):
        say(f"its owner was killed, and the work that was in /tmp is now in {kept}")
    if unset := [
        each for each in state.saved.policy.env.keep if each.isidentifier() and each not in os.environ
    ]:
        say(f"not set here, and so not in the sandbox: {', '.join(unset)}")
    holder = earlier.run and ChangeStore(earlier.run).holder().run
    if (other := names.by_run().get(holder or "", name.lower())) != name.lower():
        say(f"its held changes have moved to sandbox {other}, so it starts without them")
        return replace(state, run=None)
    return state


def _stop(named: NamedSandbox, kill_after: float = float("inf")) -> None:
    import psutil

    if named.is_running() and (pid := named.owner_pid()):
        with suppress(psutil.NoSuchProcess):
            owner = psutil.Process(pid)
            owner.terminate()
            owner.resume()
            deadline = time.monotonic() + kill_after
            while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > deadline:
                    owner.kill()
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
            found = quarantine.quarantine_new_metadata(quarantine.Baseline.empty(), state.run)
            yield from post_run_scan.messages(found, state.workspace)


@contextmanager
def recording_refusal(state: SandboxState, command: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except CeilingError as error:
        from sandbox.runtime import refusals  # A client needs no signing key otherwise.

        refusals.record(replace(state.run_config(), command=tuple(command)), error)
        raise


@contextmanager
def removed_on_failure(named: NamedSandbox, seed: ChangeStore | None = None) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with suppress(SandboxError, OSError):
            os.close(named.take_cleanup_lock())
            for each in (seed.holder(), seed) if seed else ():
                store.remove(each.run)
            named.delete()
        raise

"""Forks a sandbox under review, running or stopped."""

import os
import shutil
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

from sandbox.audit import runs
from sandbox.filesystem.kept_home import KeptHome
from sandbox.policy.models import Policy
from sandbox.policy.system_policy import SystemPolicy
from sandbox.review import store
from sandbox.review.copy_layer import copy_tree
from sandbox.review.snapshot import copy_changes
from sandbox.review.store import ChangeStore
from sandbox.runtime import kept_root
from sandbox.runtime.client import Connection
from sandbox.runtime.lifecycle import join, launch, recording_refusal, removed_on_failure, resumed, saved
from sandbox.runtime.named import NamedSandbox, SandboxState
from sandbox.util.errors import PolicyError, SandboxError
from sandbox.util.text import listing, say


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
        command = ("fork", state.name or state.run or "", name)
        with recording_refusal(state, command):
            bounded = SystemPolicy.load().apply(state.saved.policy, Path(state.workspace))
        if not bounded.filesystem.review:
            raise PolicyError(
                "only a sandbox under review can be forked, since two that work in place would share their files"
                + f"\nto put it under review: sandbox stop {state.name} && sandbox up {state.name} --review"
                * bool(state.name)
            )
        if bounded.filesystem.writable_root and not state.name:
            raise PolicyError("a writable root can be forked only from a sandbox that has a name")
        seed = ChangeStore(runs.new_id())
        copy = resumed(replace(_for_fork(state), name=name, run=seed.run, forked_from=state.run))
        with removed_on_failure(named, seed):
            named.delete()
            _copy_files(source, state, home, seed, named.home(copy), name)
            stack.close()
            return launch(copy, command, tied)


def _state_of(source: str | Connection) -> tuple[SandboxState, str | None]:
    """With the folder of the host that has its home."""
    if isinstance(source, str):
        named = NamedSandbox(source)
        os.close(named.take_cleanup_lock())
        state = named.load()
        policy = state.saved.policy
        kept = (
            KeptHome.of(state.workspace, policy.programs)
            if policy.filesystem.keep_home
            else named.home(state)
        )
        return state, kept.files if kept else None
    greeting = source.greeting
    if greeting["name"]:
        return NamedSandbox(greeting["name"]).load(), greeting["home_on_host"]
    policy = Policy(**source.call("policy").result()["requested"])
    state = SandboxState("", greeting["workspace"], greeting["cwd"], saved(policy), greeting["run"])
    return state, greeting["home_on_host"]


def _for_fork(state: SandboxState) -> SandboxState:
    settings = dict(state.saved.settings)
    if settings.get(("filesystem", "keep_home")):  # It gets a copy of that home.
        del settings["filesystem", "keep_home"]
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
    name: str,
) -> None:
    is_live = isinstance(source, Connection)
    with source.holding("freeze") if isinstance(source, Connection) else ExitStack():
        changes = ChangeStore(state.run or "")
        copy_changes(changes if is_live else changes.holder(), seed, is_live=is_live)
        if state.name:
            kept_root.copy(state.name, name, state.run if is_live else None)
        if home and new_home and os.path.isdir(home):
            with store.explain_os_errors("copy the sandbox's home"):
                copy_tree(
                    home, new_home.files, "copying the home", is_upper=True
                )  # It may lie over an image's.
                if os.path.isdir(layers := f"{os.path.dirname(home)}/layers"):
                    copy_tree(layers, new_home.layers, "copying the home", is_upper=True)
                with suppress(FileNotFoundError):
                    shutil.copy(f"{os.path.dirname(home)}/home.json", new_home.folder)
        if isinstance(source, Connection):
            source.call(
                "blocked"
            ).result()  # This raises if it has stopped meanwhile, which removes its layers.

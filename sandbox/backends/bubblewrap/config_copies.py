"""Shows a repository's config as a symlink to a private copy, which git can replace by a rename.

A file that is a mount point cannot be replaced, but git follows a symlink first and works beside its target.
"""

import os
from collections.abc import Container, Iterator
from contextlib import ExitStack

from sandbox.backends.base import RunContext, SandboxSpec
from sandbox.backends.bubblewrap.args import Step
from sandbox.backends.bubblewrap.remount import Change
from sandbox.filesystem import repo_config, scratch


class ConfigCopies:
    def __init__(self, spec: SandboxSpec) -> None:
        self._mount_plan, self._folder = spec.mount_plan, f"{scratch.run_folder(spec.run)}/git"

    def steps(self, late: Container[str]) -> Iterator[Step]:
        if configs := self._configs(late):
            yield Step(("--bind", self._folder, repo_config.GUEST_FOLDER), "private copies of git's config")
        for config in configs:
            yield Step(("--symlink", repo_config.guest_path(config), _symlink(config)), f"for {config}")

    def prepare(self, late: Container[str], context: RunContext, cleanup: ExitStack) -> dict[str, Change]:
        """Make the copies. `cleanup` must end every process of the sandbox before it comes to this."""
        if configs := self._configs(late):
            os.mkdir(self._folder, 0o700)
        self._originals = originals = repo_config.make_copies(configs, self._folder)
        if originals:
            arguments = originals, self._folder, self._mount_plan.workspace
            context.watchdog.add(repo_config.save_changes, *arguments)
            cleanup.callback(lambda: list(map(context.warn, repo_config.save_changes(*arguments))))
        return {config: ("link", config, _symlink(config)) for config in originals}

    def renew(self, config: str, context: RunContext) -> Change | None:
        """After the host has replaced a config. There must be no process in the sandbox."""
        if config not in self._originals:
            return None
        old = {config: self._originals.pop(config)}
        for warning in repo_config.save_changes(old, self._folder, self._mount_plan.workspace):
            context.warn(warning)
        self._originals |= repo_config.make_copies([config], self._folder)
        return ("link", config, _symlink(config)) if config in self._originals else None

    def _configs(self, late: Container[str]) -> list[str]:
        return [config for config in self._mount_plan.git_configs if config in late]


def _symlink(config: str) -> str:
    return f"{repo_config.GUEST_FOLDER}-{os.path.basename(repo_config.guest_path(config))}"

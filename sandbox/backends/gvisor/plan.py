"""A planned gVisor sandbox, which can be printed or launched."""

import errno
import os
import socket
import stat
from contextlib import ExitStack
from dataclasses import dataclass

from sandbox.backends import seccomp
from sandbox.backends.base import ExecSpec, Instance, RunContext
from sandbox.backends.bubblewrap.args import Step
from sandbox.backends.bubblewrap.entrypoint import Entrypoint
from sandbox.backends.bubblewrap.plan import BubblewrapPlan
from sandbox.backends.gvisor import bundle, limits
from sandbox.backends.gvisor.instance import GvisorInstance
from sandbox.backends.idmap import CAPABILITIES
from sandbox.backends.limits import defaults
from sandbox.egress.netns_helper import GUEST_ADDRESS

# gVisor sets no extended attributes, and this call fails with EBADF for a symlink, which `ls -l` would report.
_BROKEN_CALLS = (seccomp.Denial("lgetxattr", errno.EOPNOTSUPP),)


@dataclass(frozen=True)
class GvisorPlan(BubblewrapPlan):
    runsc: str

    def describe(self) -> str:
        lines = [f"in that sandbox, with its capabilities, which no command gets: {self.runsc}"]
        lines += (f"  {step}" for step in self._flags())
        lines.append(f"in gVisor: {limits.processes(self.spec.policy.limits)} processes")
        return "\n".join([super().describe(), *lines])

    def launch(self, context: RunContext, single_command: ExecSpec | None) -> Instance:
        root, bounds = self.root, self.spec.policy.limits
        bridge, bridge_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with bridge_end, ExitStack() as cleanup:
            cleanup.enter_context(bridge)
            root.prepare(context, cleanup)
            if root.ids:
                limits.check_with_several_users(bounds, context)
            self._warn_of_foreign_group(context)
            capabilities = CAPABILITIES if root.has_capabilities else {}
            settings = bundle.Settings(
                argv=bundle.command(self._flags()),
                folder=bundle.FOLDER,
                tree=bundle.TREE,
                resolver=GUEST_ADDRESS,
                ids=root.own_ids(),
                has_others=bool(root.ids),
                capabilities=sum(1 << number for number in capabilities.values()),
                filter=seccomp.program(fakes_chown=root.fakes_chown, more=_BROKEN_CALLS),
                shared_memory=defaults.shared_memory(bounds),
                is_single=single_command is not None,
            )
            pids = limits.processes(bounds) + limits.SUPERVISORS_TASKS - settings["is_single"]
            own_steps, argv = bundle.build(self.runsc, self.host_mounts, settings, pids)
            for_runsc = ("--cap-add", "ALL", *(() if root.ids else ("--uid", "0", "--gid", "0")))
            steps = (*self.steps, *root.steps(), Step(("--as-pid-1", "--chdir", "/", *for_runsc)))
            return GvisorInstance(
                bridge,
                bridge_end,
                settings["is_single"],
                self.program,
                root,
                (*steps, *own_steps, *self.last_steps),
                self.late,
                Entrypoint(own_steps, argv, [bridge_end.fileno()], True),
                root.variables(self.variables),
                context,
                cleanup.pop_all(),
            )

    def _warn_of_foreign_group(self, context: RunContext) -> None:
        status = os.stat(workspace := self.spec.mount_plan.workspace)
        if status.st_mode & stat.S_ISGID and status.st_gid != os.getgid():
            context.warn(
                f"{workspace} passes another group than yours on to new files, so gVisor cannot make any there\n"
                "to make that group yours: newgrp"
            )

    def _flags(self) -> list[Step]:
        mounts = self.spec.mount_plan.mounts
        return bundle.flags(has_sockets=any((m.role, m.access) == ("socket", "read") for m in mounts))

"""What the adapters share: reading a policy, an empty workspace, and telling a model what was refused."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from typing import Any

from sandbox import AsyncSandbox, Policy, PolicyError, Result, load_policy

PolicySource = Policy | str | os.PathLike[str] | None
# Models write for bash, which an image may lack.
SHELL = ("/bin/sh", "-c", 'command -v bash >/dev/null && exec bash -c "$1"; exec sh -c "$1"', "sh")


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around a framework's imports."""
    try:
        yield
    except ImportError as error:
        raise type(error)(
            f"{error}\nthis adapter needs its framework: pip install 'sandbox-first[{extra}]'",
            name=error.name,
        ) from None


def policy_from(source: PolicySource) -> Policy:
    """A path names a TOML file. No other config file is read."""
    if isinstance(source, Policy | None):
        return source or Policy()
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise PolicyError("give a Policy, or the path of a TOML file")
    return load_policy(config=source, discover=False)


def replaced(policy: Policy, **settings: Any) -> Policy:
    """A dict replaces only the keys that it has, in the table of that name."""
    tables = policy.model_dump(exclude_unset=True)
    for name, value in settings.items():
        tables[name] = tables.get(name, {}) | value if isinstance(value, dict) else value
    return Policy(**tables)


def empty_workspace(policy: Policy, cleanup: ExitStack | AsyncExitStack) -> tuple[Policy, str]:
    """The arguments for a sandbox on a new folder, which `cleanup` removes."""
    private = tempfile.mkdtemp(prefix="sandbox-workspace-")
    cleanup.callback(_remove, private)
    os.mkdir(workspace := os.path.join(os.path.realpath(private), "workspace"))
    os.chmod(workspace, 0o755)  # For the sandbox's other users. The folder above keeps the host's out.
    # $TMPDIR may lie in a project, whose top would then become the workspace.
    return replaced(policy, filesystem={"project": False}), workspace


def _remove(folder: str) -> None:
    """Python's own way needs a descriptor for each level, and a sandbox can make thousands."""
    script = 'rm -rf "$1" 2>/dev/null || { chmod -R u+rwX "$1"; rm -rf "$1"; }'
    subprocess.run(["/bin/sh", "-c", script, "sh", folder], env={"PATH": os.defpath}, check=True)


async def start_on_empty_workspace(policy: Policy, cleanup: AsyncExitStack) -> AsyncSandbox:
    return await cleanup.enter_async_context(AsyncSandbox(*empty_workspace(policy, cleanup)))


def notes(result: Result[Any]) -> str:
    """Lines to add to a command's output, for what the sandbox did to it."""
    lines = [*result.limits_met, *map(str, result.blocked)]
    lines += ["the middle of the output was cut"] * result.truncated
    lines += ["the command timed out, and was killed"] * result.timed_out
    return "".join(f"\nsandbox: {line}" for line in lines) + "\n" * bool(lines)

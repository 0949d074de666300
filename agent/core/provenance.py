"""Where the parts of an agent's policy came from, which the merged policy no longer shows."""

from pydantic import Field

from sandbox.policy.models import Policy
from sandbox.policy.table import Table


class Provenance(Table):
    """It is saved with the conversation, and sent with a batch's task."""

    # Whether config files that were not named may be read.
    discover: bool = True
    # Whether the user's own guide, skills and subagents are used.
    user_files: bool = True
    # The files that were named with --config.
    named_files: tuple[str, ...] = ()
    # What all the files add up to. `SavedPolicy` saves it, without its secrets.
    config: Policy = Field(default_factory=Policy, exclude=True)
    # The MCP servers that the trusted project defines or alters. Only these may use its code.
    project_servers: tuple[str, ...] = ()
    # The commands of the hooks that may refuse a call, but not approve one.
    guard_hooks: tuple[str, ...] = ()
    # The commands of the hooks that come only from Claude Code's files, and so have its defaults.
    claude_hooks: tuple[str, ...] = ()
    # The read grants that were added for the user's skills and hooks.
    skill_folders: tuple[str, ...] = ()
    # For a batch's task, the batch's workspace, which is as untrusted as the task's own.
    batch_root: str | None = None

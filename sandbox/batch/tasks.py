"""Parse the lines of a batch file, and derive each task's workspace and policy from the batch's."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, StrictInt, ValidationError, model_validator
from wcmatch import glob

from sandbox.batch import images
from sandbox.egress.capture_file import RUN_FIELD
from sandbox.filesystem import globs
from sandbox.policy import anchors
from sandbox.policy.audit_table import LabelKey, LabelValue
from sandbox.policy.layers import merge
from sandbox.policy.models import Limits, Policy, RuleText
from sandbox.policy.rules import parse_rule
from sandbox.policy.table import PathText, Table, Text
from sandbox.policy.taint import Taint
from sandbox.policy.validation_errors import describe
from sandbox.util.errors import PolicyError
from sandbox.util.text import printable

MAX_LINE_BYTES = 1 << 20


class _Network(Table):
    allow: tuple[RuleText, ...] | None = None  # Replaces the batch's rules, which must cover it.
    deny: tuple[RuleText, ...] = ()


class _Filesystem(Table):
    hide: tuple[PathText, ...] = ()
    protect: tuple[PathText, ...] = ()
    read_only: bool = False


class Task(Table):
    """One line of a batch file. It may narrow the batch's policy, and never widen it."""

    id: Annotated[str, Field(min_length=1, max_length=500)] | StrictInt
    command: tuple[Text, ...] = ()
    task: Text = ""
    workspace: PathText = "."
    image: Annotated[Text, Field(min_length=1)] | None = None  # `PermittedImages` checks it.
    limits: Limits = Field(default_factory=Limits)
    network: _Network = Field(default_factory=_Network)
    filesystem: _Filesystem = Field(default_factory=_Filesystem)
    labels: dict[LabelKey, LabelValue] = Field({})

    @model_validator(mode="after")
    def _has_command_or_task(self) -> Self:
        if bool(self.command) == bool(self.task.strip()):
            raise ValueError("give either a command, as a list of words, or a task for the agent")
        return self

    def started_in(self, cwd: Path, root: Path) -> Self:
        """This line of a batch that starts in `cwd`, with its relative paths as seen from the workspace `root`."""
        if cwd == root:
            return self
        if self.workspace != ".":
            return self.model_copy(update={"workspace": str(cwd / os.path.expanduser(self.workspace))})
        files = anchors.typed_in(cwd, self.model_dump(include={"filesystem"}))["filesystem"]
        return self.model_copy(update={"filesystem": _Filesystem(**files)})

    def resolve_workspace(self, root: Path, batch: Policy) -> Path:
        """Return the task's workspace, with symlinks resolved.

        It must be inside the batch's, `root`, and not under a hidden or protected path, which being the
        workspace would expose. Raises PolicyError otherwise.
        """
        if self.workspace == ".":
            return root
        # Symlink attack: one task replaces the folder of a later one with a link.
        folder = Path(Taint().resolve(root / os.path.expanduser(self.workspace)))
        if not folder.is_relative_to(root):
            raise PolicyError(
                f"the workspace {folder} is outside the batch's, {root}; name a wider one with -C"
            )
        if not folder.is_dir():
            raise PolicyError(f"the workspace {folder} is not a folder")
        ancestors = [
            str(path) for path in (folder, *folder.parents) if path != root and path.is_relative_to(root)
        ]
        for pattern in (*batch.filesystem.hide, *batch.filesystem.protect):
            base, rest = globs.split(pattern, str(root))
            absolute_pattern = os.path.normpath(f"{glob.escape(os.path.realpath(base))}/{rest}")
            if any(
                glob.globmatch(ancestor, absolute_pattern, flags=glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE)
                for ancestor in ancestors
            ):
                raise PolicyError(
                    f"the workspace {folder} lies in {pattern}, which the batch hides or protects"
                )
        return folder

    def narrow_policy(self, root: Path, batch: Policy) -> Policy:
        """Return the batch's policy, narrowed by this line. Raises PolicyError if the line asks for more."""
        tables = batch.model_dump(exclude_unset=True)
        limits = self.limits.model_dump(exclude_none=True, exclude_defaults=True)
        for name, value in limits.items():
            if (maximum := getattr(batch.limits, name)) is not None and value > maximum:
                raise PolicyError(f"limits.{name}: {value} is more than the batch's {maximum}")
        files = self.filesystem.model_dump(exclude_defaults=True)
        tables = merge(
            tables, {"limits": limits, "filesystem": files, "network": {"deny": self.network.deny}}
        )
        labels = self.labels | {"task": printable(str(self.id))[:256]}
        tables = merge(tables, {"audit": {"labels": labels}})
        if self.network.allow is not None:
            for rule in self.network.allow:
                if not _is_covered(rule, batch):
                    raise PolicyError(f"network.allow: {rule} is more than the batch allows")
            # What a run would discover for itself, or observe, is replaced too.
            tables["network"] |= {"allow": self.network.allow, "registries": False, "remotes": False}
            tables["network"].pop("observe", None)
            tables["servers"] = {
                name: server | {"allow": False} for name, server in tables.get("servers", {}).items()
            }
        # The batch's relative paths must still refer to `root`, not to the task's workspace. Hidden and
        # protected paths keep their first form too, since a glob with no slash matches at any depth.
        folder = Path(os.path.realpath(root / os.path.expanduser(self.workspace)))
        if image := self.image or batch.image:
            tables["image"] = image if folder == root else images.from_root(image, root)
        if folder != root and batch.network.remotes:  # Another repository's would be more than the batch's.
            tables["network"]["remotes"] = False
        rebased = {
            key: tuple(new for old in getattr(batch.filesystem, key) for new in rebase(old, root, folder))
            for key in ("hide", "protect")
        }
        tables = merge(tables, {"filesystem": {key: found for key, found in rebased.items() if found}})
        if self.workspace != ".":
            for key in ("read", "write", "sockets"):
                rooted = (str(root / os.path.expanduser(path)) for path in getattr(batch.filesystem, key))
                tables["filesystem"][key] = tuple(rooted)
            for key in ("upstream_ca", "capture"):
                if path := getattr(batch.network, key):
                    tables["network"][key] = str(root / os.path.expanduser(path))
            tables["network"]["addons"] = tuple(
                str(root / os.path.expanduser(path)) for path in batch.network.addons
            )
        if batch.network.capture and RUN_FIELD not in batch.network.capture:
            raise PolicyError(
                f"each task would replace the capture of the one before: put {RUN_FIELD} in its name"
            )
        return Policy(**tables)


def rebase(pattern: str, root: Path, folder: Path) -> list[str]:
    """A glob of the batch's workspace as a task in `folder` must write it, if that differs.

    It is relative, so that it also holds on a node, where the workspace has another path.
    """
    anchor, pattern = anchors.split(pattern)
    if anchor or os.path.isabs(os.path.expanduser(pattern)) or folder == root or pattern.startswith("**/"):
        return []
    return [f"{os.path.relpath(root, folder)}/{pattern.removeprefix('./')}"]


def _is_covered(rule: str, batch: Policy) -> bool:
    return any(parse_rule(allowed).covers(parse_rule(rule)) for allowed in batch.network.allow)


def read(path: Path) -> Iterator[tuple[int, Task | str]]:
    """Yield each line's number, with its task or a message that says what is wrong with it."""
    with open(path, "rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
            if len(line) > MAX_LINE_BYTES:
                raise PolicyError(
                    f"{path}, line {number}: it is over the limit of {MAX_LINE_BYTES >> 20} MiB"
                )
            try:
                if text := line.decode("utf-8-sig").strip():
                    yield number, Task.model_validate(json.loads(text))
            except UnicodeDecodeError:
                raise PolicyError(
                    f"{path}, line {number}: it is not UTF-8 text; save the file as UTF-8"
                ) from None
            except ValidationError as error:
                yield number, describe(error, Task).replace("a table", "a JSON object")
            except (ValueError, RecursionError) as error:
                yield number, f"it is not JSON ({getattr(error, 'msg', 'too deep')}); write one object a line"

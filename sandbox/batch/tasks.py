"""The lines of a batch file, and the policy that each one gets."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, StrictInt, ValidationError, model_validator
from wcmatch import glob

from sandbox.filesystem import globs
from sandbox.policy.layers import merge
from sandbox.policy.models import Limits, Policy, RuleText
from sandbox.policy.rules import parse_rule
from sandbox.policy.table import PathText, Table, Text
from sandbox.policy.validation_errors import describe
from sandbox.util.errors import PolicyError

LONGEST_LINE = 1 << 20


class _Network(Table):
    allow: tuple[RuleText, ...] | None = None  # In place of the batch's, which must cover it.
    deny: tuple[RuleText, ...] = ()


class _Filesystem(Table):
    hide: tuple[PathText, ...] = ()
    protect: tuple[PathText, ...] = ()
    read_only: bool = False


class Task(Table):
    id: Annotated[str, Field(min_length=1, max_length=500)] | StrictInt
    command: tuple[Text, ...] = ()
    task: Text = ""
    workspace: PathText = "."
    limits: Limits = Field(default_factory=Limits)
    network: _Network = Field(default_factory=_Network)
    filesystem: _Filesystem = Field(default_factory=_Filesystem)

    @model_validator(mode="after")
    def _has_one_thing_to_do(self) -> Self:
        if bool(self.command) == bool(self.task.strip()):
            raise ValueError("give either a command, as a list of words, or a task for the agent")
        return self

    def folder(self, root: Path, batch: Policy) -> Path:
        folder = Path(os.path.realpath(root / os.path.expanduser(self.workspace)))
        if not folder.is_relative_to(root):
            raise PolicyError(
                f"the workspace {folder} is outside the batch's, {root}; name a wider one with -C"
            )
        if not folder.is_dir():
            raise PolicyError(f"the workspace {folder} is not a folder")
        steps = [
            str(each) for each in (folder, *folder.parents) if each != root and each.is_relative_to(root)
        ]
        for pattern in (*batch.filesystem.hide, *batch.filesystem.protect):
            base, rest = globs.split(pattern, str(root))
            wanted = os.path.normpath(f"{glob.escape(os.path.realpath(base))}/{rest}")
            if any(
                glob.globmatch(step, wanted, flags=glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE)
                for step in steps
            ):
                raise PolicyError(
                    f"the workspace {folder} lies in {pattern}, which the batch hides or protects"
                )
        return folder

    def policy(self, root: Path, batch: Policy) -> Policy:
        """The batch's policy, narrowed. Raises PolicyError if this line asks for more."""
        tables = batch.model_dump(exclude_unset=True)
        limits = self.limits.model_dump(exclude_none=True, exclude_defaults=True)
        for name, value in limits.items():
            if (most := getattr(batch.limits, name)) is not None and value > most:
                raise PolicyError(f"limits.{name}: {value} is more than the batch's {most}")
        files = self.filesystem.model_dump(exclude_defaults=True)
        tables = merge(
            tables, {"limits": limits, "filesystem": files, "network": {"deny": self.network.deny}}
        )
        if self.network.allow is not None:
            for rule in self.network.allow:
                if not _is_covered(rule, batch):
                    raise PolicyError(f"network.allow: {rule} is more than the batch allows")
            tables["network"]["allow"] = self.network.allow
        if self.workspace != ".":  # The batch's relative paths go on meaning what they meant.
            for key in ("read", "write", "sockets", "hide", "protect"):
                written = tables["filesystem"].get(key, ())
                rooted = tuple(
                    str(root / os.path.expanduser(path)) for path in getattr(batch.filesystem, key)
                )
                denials = (
                    *written,
                    *(path for path, was in zip(rooted, written, strict=False) if "/" in was),
                )
                tables["filesystem"][key] = denials if key in ("hide", "protect") else rooted
            if batch.network.upstream_ca:
                tables["network"]["upstream_ca"] = str(root / os.path.expanduser(batch.network.upstream_ca))
        return Policy(**tables)


def _is_covered(text: str, batch: Policy) -> bool:
    return any(parse_rule(most).covers(parse_rule(text)) for most in batch.network.allow)


def read(path: Path) -> Iterator[tuple[int, Task | str]]:
    """Each line's number, with its task or what is wrong with it."""
    with open(path, "rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), b""), 1):
            if len(line) > LONGEST_LINE:
                raise PolicyError(f"{path}, line {number}: it is over the limit of {LONGEST_LINE >> 20} MiB")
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

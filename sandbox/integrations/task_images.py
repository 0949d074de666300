"""Has Docker or Podman build a task's Dockerfile, once for each content of its folder. No policy applies to that."""

import asyncio
import hashlib
import os
import shutil
import stat
from asyncio.subprocess import DEVNULL, PIPE, STDOUT
from contextlib import suppress
from pathlib import Path
from typing import Literal
from weakref import WeakValueDictionary

from sandbox import PolicyError, SandboxError

BuildMode = Literal["offline", "online"]
# No registry can have this name, so a stranger's image never stands in for one that was not built.
REPOSITORY = "built-here.invalid/task"
# Not PATH, which may hold a folder that a sandbox has written.
_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/opt/homebrew/bin:/run/current-system/sw/bin"
_locks = WeakValueDictionary[str, asyncio.Lock]()


async def image_of(folder: Path, mode: BuildMode | None, *, rebuild: bool) -> str:
    """The image's name. Without a `mode`, it must have been built before."""
    name = f"{REPOSITORY}:{await asyncio.to_thread(_content_hash, folder)}"
    async with _locks.setdefault(name, asyncio.Lock()):  # Trials of one task start together.
        if not (engine := await find_engine()):
            if rebuild:
                raise SandboxError(
                    f"building {folder}/Dockerfile needs Docker or Podman, and neither answers"
                )
            return name  # The sandbox's own cache may have it.
        if not rebuild and (await _run(engine, "image", "inspect", name))[0] == 0:
            return name
        if not mode:
            raise PolicyError(
                f"{folder}/Dockerfile must be built, and a build runs outside the sandbox and its policy\n"
                "if you trust the task: --ek build=offline, or build=online to give it the engine's network"
            )
        flags = ["--network=none"] * (mode == "offline")
        status, output = await _run(
            engine, "build", "--force-rm", *flags, "--tag", name, str(folder.absolute())
        )
        if status:
            lines = "".join(f"\n  {repr(line)[1:-1]:.300}" for line in output.splitlines()[-15:])
            raise SandboxError(f"the {mode} build of {folder}/Dockerfile failed:{lines}")
    return name


def _content_hash(folder: Path) -> str:
    """Harbor's own leaves out symlinks, modes and some folders, so one task could plant another's image."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        mode, content = path.lstat().st_mode, ""
        if stat.S_ISLNK(mode):
            content = os.readlink(path)
        elif stat.S_ISREG(mode):
            with path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        digest.update(os.fsencode(f"{path.relative_to(folder)}\0{mode}\0{content}\0"))
    return digest.hexdigest()[:40]


async def find_engine() -> str | None:
    is_chosen = os.environ.get("DOCKER_HOST") or os.environ.get("DOCKER_CONTEXT")
    # A sandbox looks for the image only in an engine that the user has chosen.
    for name in (
        ("docker",) if is_chosen and shutil.which("docker", path=_SYSTEM_PATH) else ("docker", "podman")
    ):
        if (program := shutil.which(name, path=_SYSTEM_PATH)) and (await _run(program, "version"))[0] == 0:
            return program
    return None


async def _run(*argv: str) -> tuple[int, str]:
    """The exit status, and the end of the output."""
    process, end = await asyncio.create_subprocess_exec(*argv, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT), b""
    try:
        while process.stdout and (chunk := await process.stdout.read(1 << 16)):
            end = (end + chunk)[-(1 << 14) :]
        return await process.wait(), end.decode(errors="replace")
    except BaseException:
        with suppress(ProcessLookupError):
            process.terminate()  # The engine then gives the build up.
        raise

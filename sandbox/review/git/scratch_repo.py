"""The only place where review runs git on the host: a scratch repository with our own config and no hooks.

Running git in a sandbox-writable repository would execute whatever its config or hooks name. The scratch
repository borrows only data from the real one and from the held changes: objects, the shallow list and an
index.
"""

import io
import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Self

from sandbox.filesystem import gitconfig
from sandbox.filesystem.programs import find_program, passed_over
from sandbox.policy.taint import Taint
from sandbox.review.blobs import BlobStore
from sandbox.review.entries import Change, Entry, is_a
from sandbox.review.safe_fs import NoFollowTree
from sandbox.util.errors import SandboxError
from sandbox.util.files import remove_tree

_TIMEOUT_SECONDS = 300
_MAX_OUTPUT_BYTES = 256 << 20
_BATCH_BYTES = 32 << 20
_BORROWED = re.compile(r"objects/[0-9a-f]{2}/.*|objects/pack/.*\.(pack|idx)|shallow")


class GitError(SandboxError):
    """Git is missing, or could not make sense of what the run left."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


def batches[T](items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    """Group items for one call of git each, so that neither the calls nor the memory add up."""
    batch, total = list[T](), 0
    for item in items:
        batch.append(item)
        if (total := total + size(item) + 100) >= _BATCH_BYTES:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


class ScratchRepo:
    """A temporary repository with the objects of `repository` and those that `changes` add."""

    def __init__(
        self, host: NoFollowTree, blobs: BlobStore, repository: str, changes: Iterable[Change] = ()
    ) -> None:
        self.host, self.blobs, self.repository = host, blobs, repository
        self._changes = [change for change in changes if is_a("file", change.after)]

    def __enter__(self) -> Self:
        self.folder = Path(tempfile.mkdtemp(dir=self.blobs.folder.parent, prefix="git-"))
        self.git_dir, self.files = self.folder / "git", self.folder / "files"
        try:
            self._populate()
        except BaseException:
            remove_tree(self.folder)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        remove_tree(self.folder)

    def _populate(self) -> None:
        for folder in (self.files, self.git_dir / "refs", self.git_dir / "objects/info"):
            folder.mkdir(parents=True)
        config = self.host.read(f"{self.repository}/config", 1 << 20)
        for change in self._changes:
            name = change.path.removeprefix(f"{self.repository}/")
            if change.after and _BORROWED.fullmatch(name) and not change.before:
                (self.git_dir / name).parent.mkdir(exist_ok=True)
                (self.git_dir / name).symlink_to(self.blobs.path(change.after))
            elif name == "config" and not config:
                config = self.blobs.read(change.after, 1 << 20)
        if shallow := self.host.read(f"{self.repository}/shallow", 16 << 20):
            (self.git_dir / "shallow").unlink(missing_ok=True)
            (self.git_dir / "shallow").write_bytes(shallow)
        settings = dict(gitconfig.parse(os.fsdecode(config))[0])
        self.hash = "sha256" if settings.get("extensions.objectformat") == "sha256" else "sha1"
        self.is_partial = any(key.endswith((".promisor", ".partialclone")) for key in settings)
        scratch_config = {"core.repositoryformatversion": "1", "extensions.objectformat": self.hash}
        scratch_config |= dict.fromkeys(
            ("core.commitgraph", "core.multipackindex", "core.splitindex"), "false"
        )
        (self.git_dir / "config").write_text(gitconfig.render(list(scratch_config.items())))
        (self.git_dir / "HEAD").write_text("ref: refs/heads/none\n")
        if is_a("folder", self.host.entry(objects := f"{self.repository}/objects")):
            quoted = "".join(f"\\{byte:03o}" for byte in os.fsencode(objects))
            (self.git_dir / "objects/info/alternates").write_text(f'"{quoted}"\n')

    def put_index(self, folder: str, content: bytes) -> Path:
        """Make `content` the scratch index. If it is a split index, its shared part is in `folder`."""
        index = self.git_dir / "index"
        index.unlink(missing_ok=True)
        if content:
            index.write_bytes(content)
        held = {os.path.basename(c.path): c.after for c in self._changes if os.path.dirname(c.path) == folder}
        for name in {*self.host.names(folder), *held}:
            if name.startswith("sharedindex.") and not (self.git_dir / name).exists():
                shared_index = self.host.read(f"{folder}/{name}", _MAX_OUTPUT_BYTES)
                (self.git_dir / name).write_bytes(
                    shared_index or self.blobs.read(held.get(name), _MAX_OUTPUT_BYTES)
                )
        return index

    def forget(self, paths: Iterable[str]) -> None:
        """Stop borrowing the objects at these paths of the real repository."""
        for path in paths:
            (self.git_dir / path.removeprefix(f"{self.repository}/")).unlink(missing_ok=True)

    def describe(self, ids: Iterable[str]) -> dict[str, tuple[str, int]]:
        """The type and size of each object that exists."""
        rows = self._look_up(ids, "%(objectname) %(objecttype) %(objectsize)")
        return {row[0]: (row[1], int(row[2])) for row in rows if len(row) == 3}

    def peel(self, ids: Iterable[str]) -> dict[str, str]:
        """The commit that each object is, or is a tag of."""
        rows = self._look_up((f"{each}^{{commit}} {each}" for each in ids), "%(objectname) %(rest) .")
        return {row[1]: row[0] for row in rows if len(row) == 3}

    def _look_up(self, queries: Iterable[str], form: str) -> list[list[str]]:
        text = "".join(f"{query}\n" for query in queries)
        answer = self.git("cat-file", "--buffer", f"--batch-check={form}", input_text=text) if text else ""
        return [line.split() for line in answer.splitlines()]

    def store_blobs(self, ids: Iterable[str], max_bytes: int) -> dict[str, Entry]:
        """Copy git's blobs to the blob store. The entry of one over `max_bytes` has only its size."""
        sizes = {each: size for each, (kind, size) in self.describe(set(ids)).items() if kind == "blob"}
        stored = {each: Entry("file", size=size) for each, size in sizes.items()}
        for batch in batches((each for each in sizes if sizes[each] <= max_bytes), sizes.__getitem__):
            text = self.git("cat-file", "--buffer", "--batch=", input_text="\n".join(batch) + "\n")
            output = io.BytesIO(os.fsencode(text))
            for each in batch:  # An empty header line comes before each content, and a newline after it.
                stored[each] = self.blobs.add(output.read(sizes[each] + 2)[1:-1])
        return stored

    def git(
        self, *arguments: str, input_text: str = "", ok_statuses: tuple[int, ...] = (0,), max_bytes: int = 0
    ) -> str:
        """Run git without the user's environment or config, with limits on time and output."""
        max_bytes = max_bytes or _MAX_OUTPUT_BYTES
        environment = {
            "GIT_DIR": str(self.git_dir),
            "GIT_WORK_TREE": str(self.files),
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_ATTR_NOSYSTEM": "1",
            "GIT_NO_REPLACE_OBJECTS": "1",
            "HOME": str(self.folder),
            "LC_ALL": "C",
        }
        (self.folder / "input").write_bytes(os.fsencode(input_text))
        with (
            open(self.folder / "input", "rb") as stdin,
            open(self.folder / "errors", "w+b") as stderr,
            subprocess.Popen(
                [self._git, *arguments],
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=stderr,
                cwd=self.files,
                env=environment,
            ) as process,
        ):
            assert process.stdout
            timer = threading.Timer(_TIMEOUT_SECONDS, process.kill)
            timer.start()
            try:
                if len(output := process.stdout.read(max_bytes)) == max_bytes:
                    process.kill()
                status = process.wait()
            finally:
                timer.cancel()
            # Git may have exited before the kill, with the rest of its output still in the pipe.
            if status not in ok_statuses or len(output) == max_bytes:
                stderr.seek(0)
                message = os.fsdecode(stderr.readline(300)).strip()
                raise GitError(f"git {arguments[0]} failed: {message or 'there is too much to read'}", status)
        return os.fsdecode(output)

    @cached_property
    def _git(self) -> str:
        if found := find_program("git", Taint(self.host.roots), os.environ):
            return found
        raise GitError("git is not installed on the host" + passed_over("git", os.environ))

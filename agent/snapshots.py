"""Lists, saves and restores the workspace's files for /undo.

All of it happens in the sandbox, with its rights, so it is the same for an overlay, a copy and the real workspace.
The copies are tar archives in the sandbox's temporary folder, which the host never opens. What /undo is about to
remove or overwrite goes to the host as an archive too, which is stored and never unpacked.
"""

import os
import re
import stat
import tempfile
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import batched, count
from typing import NamedTuple

from sandbox.filesystem.leftovers import rescue_folder
from sandbox.runtime.process import Process, Result
from sandbox.util.errors import SandboxError
from sandbox.util.paths import make_private

from .environment import SandboxEnvironment

MAX_FILE_BYTES = 20 << 20
_MAX_TOTAL_BYTES, _MIN_TURN_BYTES = 1 << 30, 20 << 20  # A turn may save some even after the total is reached.
_MAX_LISTING_BYTES = 64 << 20
_MAX_IGNORED_FOLDERS = 300  # find tests each folder against each of these.
_FILES_PER_ARCHIVE = 2000  # To extract, tar tests each member against each name.
_MAX_RESCUE_BYTES = 1 << 30
_TIMEOUT_SECONDS = 60

_PRELUDE = """PATH=/usr/bin:/bin:$PATH; export LC_ALL=C COPYFILE_DISABLE=1; unset TAR_OPTIONS
store=${TMPDIR:-/tmp}/.undo-$UNDO_ID
"""
# For the workspace and each repository near its top: `//`, its folder, its commit, and what it ignores.
# Outside a repository, an empty one of our own lets git read the .gitignore files.
_ASK_GIT = """ask() (
  cd "$1" || exit
  git rev-parse --git-dir >/dev/null || {
    export GIT_DIR="$store/git"; mkdir -p "$GIT_DIR"; git init -q --bare --template=; export GIT_WORK_TREE=.; }
  printf '//%s\\0%s\\0' "$1" "$(git rev-parse -q --verify --short=12 HEAD)"
  git -c core.fsmonitor=false ls-files -z --others --ignored --exclude-standard --directory |
    git -c core.fsmonitor=false check-ignore -z --stdin
)
ask .
for git in ./*/.git ./*/*/.git; do [ ! -e "$git" ] || ask "${git%/.git}"; done
"""
# GNU's stat, then BSD's. No path holds `//`, so that starts a record even if a name has a line feed.
_LIST = """list() { find . \\( -name .git -o -type d \\( "$@" \\) \\) -prune -print0 -o -print0; }
if stat -c %Y . >/dev/null 2>&1; then list "$@" | xargs -0 stat -c '//%f %s %h %i %.9W %.9Y %.9Z %n'
else list "$@" | xargs -0 stat -f '//%Xp %z %l %i %FB %Fm %Fc %N'; fi
"""
_RECORD = re.compile(
    r"//(\w+) (\d+) (\d+) (\d+) (\S+) (-?[\d.]+) (-?[\d.]+) (\..*?)\n(?=//|\Z)", re.DOTALL | re.ASCII
)
# If tar fails, this prints the files that it could not read. With none of those, the fault is the archive's.
_SAVE = """mkdir -p "$store" && cat > "$store/names" || exit
tar -cf "$store/$1.tar" --no-recursion --null -T "$store/names" && exit
xargs -0 sh -c 'for f; do [ -L "$f" ] || [ -r "$f" ] || printf "%s\\0" "$f"; done' sh < "$store/names"
tar -tf "$store/$1.tar" >/dev/null
"""
_RESCUE = "tar -cf - --no-recursion --null -T -"
_CHECK = 'tar -tf "$store/$1.tar" --null -T - >/dev/null'
# Files get the present time, or a build tool would take the undone turn's output for up to date.
_EXTRACT = 'tar -xpmof "$store/$1.tar" --null -T -'


class TooLarge(SandboxError):
    """The workspace cannot be listed or copied within the limits."""


class FileState(NamedTuple):
    """A path's metadata. Any write changes it."""

    mode: int
    size: int
    links: int
    inode: int
    birth: float  # The mtime, where the file system does not know it.
    mtime: float
    ctime: float

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


Listing = dict[str, FileState]  # Paths are `.` and `./NAME`.


class Snapshots:
    def __init__(self, env: SandboxEnvironment) -> None:
        self._env, self._id, self._numbers = env, os.urandom(8).hex(), count()
        # Each file's latest copy, and its archive's number.
        self._saved: dict[str, tuple[FileState, int]] = {}
        self._total_bytes = 0

    def ask_git(self) -> tuple[dict[str, str], list[str]]:
        """Each repository's commit, and the ignored folders. Without git there are none."""
        heads, ignored, top = {}, set(), "."
        words = iter(os.fsdecode(self._run(_ASK_GIT).stdout).split("\0"))
        for word in words:
            if word.startswith("//"):
                top = word[2:]
                heads[top] = next(words, "")
            elif word.endswith("/"):
                ignored.add(f"{top}/{word[:-1]}")
        return heads, sorted(ignored, key=lambda path: (path.count("/"), path))[:_MAX_IGNORED_FOLDERS]

    def scan(self, ignored: Sequence[str]) -> Listing:
        """It lists `.git` and each ignored folder, but not what is in them."""
        tests = [word for path in ignored for word in ("-o", "-path", re.sub(r"[\\*?[]", r"\\\g<0>", path))]
        result = self._run(_LIST, "-name", ".git", *tests)
        if result.truncated:
            raise TooLarge("the workspace has too many files")
        listing = {}
        for mode, size, links, inode, birth, mtime, ctime, path in _RECORD.findall(
            os.fsdecode(result.stdout)
        ):
            born = float(birth) if re.match(r"[1-9]", birth) else float(mtime)
            listing[path] = FileState(
                int(mode, 16), int(size), int(links), int(inode), born, float(mtime), float(ctime)
            )
        if "." not in listing:
            raise _failure("list the workspace", result)
        return listing

    def save(self, listing: Listing) -> None:
        """Copy each file and symlink that has no copy yet, the smallest first, as far as the limits allow."""
        if self._saved and self._run('test -e "$store/names"').exit_code:
            self._saved.clear()  # A command has emptied the temporary folder.
        names = Counter(entry.inode for entry in listing.values() if entry.links > 1 and not entry.is_folder)
        wanted = [
            (entry.size, path)
            for path, entry in listing.items()
            if (stat.S_ISREG(entry.mode) or stat.S_ISLNK(entry.mode))
            and self.archive_of(path, entry) is None
            and entry.size <= MAX_FILE_BYTES
            and names[entry.inode] < 2  # tar would store only the name of another link.
            and not path.endswith("/.git")
        ]
        limit, paths = max(_MAX_TOTAL_BYTES, self._total_bytes + _MIN_TURN_BYTES), []
        for size, path in sorted(wanted):
            if self._total_bytes + size <= limit:
                self._total_bytes += size
                paths.append(path)
        for batch in batched(sorted(paths), _FILES_PER_ARCHIVE):
            result = self._run(_SAVE, str(number := next(self._numbers)), paths=batch)
            if result.exit_code:
                raise _failure("copy the workspace", result)
            unread = set(os.fsdecode(result.stdout).split("\0"))
            self._saved |= {path: (listing[path], number) for path in batch if path not in unread}

    def archive_of(self, path: str, entry: FileState) -> int | None:
        saved, number = self._saved.get(path, (None, None))
        return number if saved == entry else None

    def rescue(self, files: Listing) -> str:
        """Store the files on the host, where `prune` removes them with the run. Returns the archive's path."""
        if sum(entry.size for entry in files.values()) > _MAX_RESCUE_BYTES:
            largest = max(files, key=lambda path: files[path].size)
            raise SandboxError(
                f"nothing was undone: it would remove or overwrite over {_MAX_RESCUE_BYTES >> 20} MiB, which is too "
                f"much to keep a copy of\nfirst remove what you do not need; the largest file is {largest[2:]!r}"
            )
        unreadable = [path for path, entry in files.items() if not entry.mode & stat.S_IRUSR]
        self._each(["chmod", "u+r"], [path for path in unreadable if stat.S_ISREG(files[path].mode)])
        run, room = rescue_folder(self._env.run_id), 2 * _MAX_RESCUE_BYTES  # Each file has a header too.
        try:
            with ExitStack() as on_failure:
                descriptor, archive = tempfile.mkstemp(".tar", f"{run.name}-undo-", make_private(run.parent))
                on_failure.callback(os.unlink, archive)
                with open(descriptor, "wb") as file:
                    tar = self._spawn(_RESCUE, paths=files, max_output=room)
                    on_failure.callback(tar.kill)
                    errors = b""
                    while any(output := tar.read(None)) and file.tell() < room:
                        file.write(output[0])
                        errors = (errors + output[1])[:1000]
                    if any(output) or (result := tar.wait()).exit_code or result.truncated:
                        raise OSError(
                            0, errors.decode(errors="replace").strip()[:300] or "tar did not finish"
                        )
                on_failure.pop_all()
        except OSError as error:
            raise SandboxError(
                f"nothing was undone: cannot keep a copy in {run.parent}: {error.strerror}"
            ) from None
        return archive

    def restore(
        self, now: Listing, wanted: Mapping[str, FileState | None], archives: Mapping[str, int]
    ) -> None:
        """Make each path as `wanted` has it, going on after a failure. A folder that is not empty stays."""
        members: dict[int, list[str]] = {}
        folders = {path: entry.mode for path, entry in wanted.items() if entry and entry.is_folder}
        for path in (path for path, entry in wanted.items() if entry and path not in folders):
            members.setdefault(archives[path], []).append(path)
        for number, names in members.items():
            if self._run(_CHECK, str(number), paths=names).exit_code:
                raise SandboxError("nothing was undone: the copies in the sandbox's /tmp are gone or damaged")
        present = [path for path in sorted(wanted, reverse=True) if path in now]
        self._each(["chmod", "u+rwx"], [path for path in reversed(present) if now[path].is_folder])
        # tar replaces a file itself.
        self._each(
            ["rm", "-f"], [p for p in present if not now[p].is_folder and (p in folders or not wanted[p])]
        )
        self._each(["rmdir"], [path for path in present if now[path].is_folder and path not in folders])
        self._each(["mkdir", "-p"], sorted(folders))
        for number, names in members.items():
            self._run(_EXTRACT, str(number), paths=names)
        for mode in set(folders.values()):
            # Without the leading zero, GNU's chmod keeps a folder's setgid bit.
            self._each(["chmod", f"{stat.S_IMODE(mode):05o}"], [p for p in folders if folders[p] == mode])

    def remove(self) -> None:
        with suppress(SandboxError):  # The sandbox has ended.
            self._run('rm -rf "$store"')

    def _each(self, command: Sequence[str], paths: Collection[str]) -> None:
        if paths:
            self._run('xargs -0 "$@"', *command, paths=paths)

    def _run(self, script: str, *words: str, paths: Iterable[str] = ()) -> Result[bytes]:
        result = self._spawn(script, *words, paths=paths).wait()
        if result.timed_out:
            raise TooLarge(f"the workspace is too large: a step took over {_TIMEOUT_SECONDS} s")
        return result

    def _spawn(
        self,
        script: str,
        *words: str,
        paths: Iterable[str] = (),
        max_output: int | None = None,
    ) -> Process[bytes]:
        return self._env.sandbox.spawn(
            ["/bin/sh", "-c", _PRELUDE + script, "undo", *words],
            input=b"".join(os.fsencode(path) + b"\0" for path in paths),
            cwd=self._env.workspace,
            env={"UNDO_ID": self._id},
            timeout=_TIMEOUT_SECONDS,
            max_output=max_output or _MAX_LISTING_BYTES,
        )


def _failure(action: str, result: Result[bytes]) -> SandboxError:
    return SandboxError(f"cannot {action}: {result.stderr.decode(errors='replace').strip()[:300]}")

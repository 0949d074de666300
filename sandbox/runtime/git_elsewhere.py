"""Names the grant that git needed, when it failed because part of a repository lies out of reach."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence

from sandbox.filesystem import git, gitconfig, user_git
from sandbox.filesystem.plan import MountPlan
from sandbox.policy.taint import Taint
from sandbox.runtime.git_trace import GitProcess
from sandbox.util import paths
from sandbox.util.pathnames import trace, within, within_any

_MAX_WARNINGS = 3
_MAX_ERRORS = 200
_MAX_ALTERNATES = 20

# A path, what it is to git, the flag that git needs for it (for a remote, that depends on the command), and
# whether a sandbox could have chosen it.
_Place = tuple[str, str, str, bool]


def warnings(plan: MountPlan, processes: Sequence[GitProcess]) -> list[str]:
    is_push = any(process.errors and "push" in process.names for process in processes)
    errors = list(dict.fromkeys(error for process in processes for error in process.errors))[-_MAX_ERRORS:]
    taint, found = Taint(), dict[str, str]()
    # With a wrong index or object folder git may not even fail, so the variables always count.
    places = [*_from_variables(plan), *(_from_repositories(plan, taint, errors) if errors else ())]
    for path, what, flag, is_suspect in places:
        real = os.path.realpath(path)
        mount = plan.mounts.covering(real)
        is_out_of_reach = not mount or mount.role == "private"
        if not is_out_of_reach or not os.path.exists(real) or within_any(real, found):
            continue
        if within(plan.home, real) or within_any(real, map(str, paths.own_folders())):
            continue
        if not any(real in warning for warning in plan.warnings):
            is_suspect = is_suspect or bool(taint.planted_link(trace(path), strict=False))
            advice = "a sandbox could have chosen that path; if it is right" if is_suspect else "to allow it"
            flag = flag or ("--write" if is_push else "--read")
            found[real] = f"git could not reach {real}, {what}\n{advice}: {flag} {shlex.quote(real)}"
    return list(found.values())[:_MAX_WARNINGS]


def _from_variables(plan: MountPlan) -> Iterator[_Place]:
    environ = plan.settings_source.environ
    for name in user_git.location_variables():
        for value in filter(None, environ.get(name, "").split(":")):
            flag = "--read" if "ALTERNATE" in name else "--write"
            yield os.path.join(plan.workspace, value), f"which {name} names", flag, False


def _from_repositories(plan: MountPlan, taint: Taint, errors: list[str]) -> Iterator[_Place]:
    own, text = f"{plan.workspace}/.git", "\n".join(errors)
    for dot_git in dict.fromkeys((own, *plan.inventory.dot_gits)):
        git_dir = git.git_dir(dot_git)
        if not git_dir or not git.is_git_dir(git_dir):
            continue
        common, is_link = git.common_dir(git_dir), os.path.islink(dot_git)
        is_suspect = not os.path.isdir(dot_git) and git.is_planted_pointer(dot_git, taint)
        is_suspect |= is_link and bool(taint.planted_link(trace(dot_git), strict=False))
        is_suspect |= common != git_dir and taint.was_changed(f"{git_dir}/commondir", or_moved=False)
        if dot_git == own or git_dir in text or (is_link and "not a git repository" in text):
            yield common, f"the git folder of {os.path.dirname(dot_git)}", "--write", is_suspect
            if os.path.isdir(objects := f"{common}/objects") and os.path.realpath(objects).endswith(
                "/objects"
            ):
                yield objects, "which holds the repository's objects", "--write", is_suspect
        yield from _alternates(f"{common}/objects", taint, is_suspect, text)
        yield from _remotes(common, os.path.dirname(dot_git), taint, is_suspect, text)
    for name in re.findall(r"'(/[^'\n]+|\.\./[^'\n]+)'", text):
        if _is_repository(path := os.path.join(plan.workspace, name)):
            yield path, "another repository", "", True


def _alternates(objects: str, taint: Taint, is_suspect: bool, errors: str) -> Iterator[_Place]:
    """A borrowed object folder may borrow in turn."""
    folders = [(os.path.realpath(objects), is_suspect)]
    for folder, suspect in folders:
        file = f"{folder}/info/alternates"
        for line in gitconfig.read_text(file).splitlines():
            path = os.path.join(folder, line)
            if "\0" not in line and os.path.isdir(f"{path}/pack") and len(folders) < _MAX_ALTERNATES:
                folders.append((path, suspect or taint.was_changed(file, or_moved=False)))
    if "alternate" in errors or any(folder in errors for folder, _ in folders[1:]):
        for folder, suspect in folders[1:]:
            yield folder, "from which the repository borrows objects", "--read", suspect


def _remotes(common: str, top: str, taint: Taint, is_suspect: bool, errors: str) -> Iterator[_Place]:
    for key, value in gitconfig.parse(gitconfig.read_text(config := f"{common}/config"))[0]:
        name = value.removeprefix("file://")
        if key.endswith((".url", ".pushurl")) and "\0" not in name and f"'{name}'" in errors:
            named = os.path.join(top, os.path.expanduser(name))
            for path in filter(_is_repository, (named, f"{named}.git")):
                suspect = is_suspect or taint.was_changed(config, or_moved=False)
                yield path, "a remote", "", suspect


def _is_repository(path: str) -> bool:
    return git.is_git_dir(path) or os.path.lexists(f"{path}/.git")

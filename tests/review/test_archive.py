import hashlib
import os
import shutil
from unittest.mock import patch

import pytest
from review.helpers import BLOB, FILE, from_archive, under_review
from support.env import put
from support.trees import snapshot

from sandbox import Changes, SandboxError
from sandbox.review import archive
from sandbox.review.entries import Change, Entry

LINK, FOLDER, REF = Entry("link", value="b"), Entry("folder", 0o755), Entry("ref", value="1" * 40)
GOOD = Change("a", None, FILE)
OUTSIDE, MALFORMED = "is not a path in the workspace", "the entry for 'a' is malformed"
INVALID = {
    "dot-dot": (OUTSIDE, [Change("../a", None, FILE)], {}),
    "dot": (OUTSIDE, [Change("./a", None, FILE)], {}),
    "absolute": (OUTSIDE, [Change("/a", None, FILE)], {}),
    "nul-in-path": (OUTSIDE, [Change("a\0", None, FILE)], {}),
    "surrogate": ("can't encode", [Change("\ud800", None, FILE)], {}),
    "no-such-root": (OUTSIDE, [GOOD], {"root": 1}),
    "negative-root": ("list of changes is malformed", [GOOD], {"root": -1}),
    "blob-name": ("list of changes is malformed", [], {"blobs": {"../escaped": 3}}),
    "blob-size": ("list of changes is malformed", [], {"blobs": {BLOB: 4, "1" * 20: -1}}),
    "no-entry": (MALFORMED, [Change("a", None, None)], {}),
    "no-content": (MALFORMED, [Change("a", None, Entry("file", value="digest"))], {}),
    "no-old-digest": (MALFORMED, [Change("a", Entry("file"), FILE)], {}),
    "unlisted-blob": (MALFORMED, [Change("a", None, FILE._replace(blob="../held.json"))], {}),
    "understated-size": (MALFORMED, [Change("a", None, FILE._replace(size=1))], {}),
    "mode": (MALFORMED, [Change("a", None, FILE._replace(mode=0o10000))], {}),
    "nul-in-target": (MALFORMED, [Change("a", None, Entry("link", value="b\0"))], {}),
    "no-target": (MALFORMED, [Change("a", None, Entry("link"))], {}),
    "blob-on-link": (MALFORMED, [Change("a", None, LINK._replace(blob="../held.json"))], {}),
    "ref-value": (MALFORMED, [Change("a", None, Entry("ref", value="ref: refs/../../x"))], {}),
    "special": ("impossible kind", [Change("a", None, Entry("special"))], {}),
    "ref-and-file": ("impossible kind", [Change("a", REF, FILE)], {}),
    "under-symlink": ("does not lie in a folder", [Change("a", None, LINK), Change("a/b", None, FILE)], {}),
    "under-deleted": ("does not lie in a folder", [Change("a", FOLDER, None), Change("a/b", None, FILE)], {}),
    "truncated": ("length is wrong", [GOOD], {"content": b"ne"}),
    "newer": ("newer version", [GOOD], {"v": 2}),
}


def test_packed_changes_apply_to_a_copy_of_the_workspace(env):
    env.repo()
    other = shutil.copytree(env.work, env.home / "other")
    changes = under_review(
        env.work, "mkdir d; ln -s ../a.txt d/link; echo two > a.txt; git commit -qam second"
    )
    archive.pack(changes.run, env.root / "archive")
    archive.unpack(env.root / "archive", "abc", other)
    assert Changes("abc").apply() == changes.apply()
    assert snapshot(other) == snapshot(env.work)
    assert env.host(f"git -C {other} log --format=%s") == "second\nfirst\n"


@pytest.mark.parametrize("case", INVALID)
def test_an_invalid_archive_is_refused_and_leaves_nothing(env, case):
    message, changes, overrides = INVALID[case]
    with pytest.raises(SandboxError, match=message):
        from_archive(env, changes, **overrides)
    assert not list(env.state.glob("held/*"))
    valid = [Change("a", None, FOLDER), Change("a/b", None, FILE), Change("a/c", None, LINK)]
    assert from_archive(env, valid).apply().paths == ("a/b", "a/c")


def test_a_header_that_is_too_long_or_too_deep_is_refused(env):
    with patch.object(archive, "_MAX_HEADER_BYTES", 50), pytest.raises(SandboxError, match="not a sound"):
        from_archive(env, [GOOD])
    with pytest.raises(SandboxError, match="not a sound"):
        archive.unpack(put(env.root / "deep", "[" * 200_000), "abc", env.work)
    assert from_archive(env, [GOOD])


def test_an_archive_cannot_replace_the_workspace_itself(env):
    env.repo()
    env.host("git worktree add -q .git/linked -b side")
    env.work = env.work / ".git/linked"
    with pytest.raises(SandboxError, match="does not lie in a folder"):
        from_archive(env, [Change("linked", FOLDER, LINK)], root=1)
    assert from_archive(env, [Change("description", None, FILE)], root=1)


def test_an_archive_cannot_pass_off_a_flagged_change_as_half_applied(env):
    changes = from_archive(env, [GOOD, Change(".envrc", None, FILE, stage="applying")])
    assert changes.apply().paths == ("a",) and os.listdir(env.work) == ["a"]


def test_an_archive_cannot_show_other_old_content_than_it_replaces(env):
    put(env.work / "a", "own")
    put(env.work / "b", "new")
    claimed = FILE._replace(value=hashlib.sha256(b"own").hexdigest())
    changes = from_archive(env, [Change("a", claimed, None), Change("b", FILE, None)])
    assert [conflict["path"] for conflict in changes.summary()["conflicts"]] == ["a"]


def test_an_archive_cannot_replace_the_changes_of_an_existing_run(env):
    changes = from_archive(env, [GOOD])
    with pytest.raises(SandboxError, match="File exists"):
        from_archive(env, [Change("b", None, FILE)])
    assert changes.apply().paths == ("a",)

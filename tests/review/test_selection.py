import os

import pytest
from review.helpers import under_review

from sandbox import SandboxError


def test_a_flagged_path_is_applied_only_if_it_is_itself_named(env):
    changes = under_review(env.work, "mkdir -p sub/.vscode; touch sub/a sub/.vscode/1 sub/.vscode/2 b")
    assert changes.apply("sub").paths == ("sub/a",)
    assert changes.apply("sub/.vscode/1").paths == ("sub/.vscode/1",)
    assert changes.apply(flagged=True).paths == ("b", "sub/.vscode/2")


def test_a_path_with_no_change_is_an_error_and_not_a_wildcard(env):
    changes = under_review(env.work, "touch a")
    for path in ("", "b"):
        with pytest.raises(SandboxError, match="no such change"):
            changes.apply(path)
    assert changes.apply("a").paths == ("a",)


def test_a_folder_stays_while_a_deletion_in_it_is_held_back(env):
    env.host("mkdir sub; touch sub/a sub/.envrc")
    assert under_review(env.work, "rm -r sub").apply().paths == ("sub/a",)
    assert os.listdir("sub") == [".envrc"]


def test_a_branch_is_applied_with_its_objects_or_not_at_all(env):
    env.repo()
    script = "git switch -qc {0}; echo {0} > {1}; git add -A; git commit -qm {0}; git switch -q main"
    under_review(env.work, script.format("plain", "b")).apply(".git/refs/heads/plain")
    assert env.host("git show plain:b") == "plain\n"
    changes = under_review(env.work, script.format("risky", ".envrc"))
    assert changes.apply(".git/refs/heads/risky").paths == ()
    changes.apply(".git")
    assert env.host("git show risky:.envrc") == "risky\n"

import pytest
from review.helpers import under_review
from support.env import put

FILL = "mkdir -p {0}; for n in $(seq 30); do echo payload > {0}/$n; done\n"


def folded(changes):
    return [folder["path"] for folder in changes.summary()["ignored"]]


def test_only_the_users_own_rules_fold_a_folder(env):
    env.repo()
    env.host("echo top > .gitignore; mkdir sub; echo inner > sub/.gitignore; echo local >> .git/info/exclude")
    put(env.home / ".config/git/ignore", "global\n")
    script = "".join(map(FILL.format, "top sub/inner local global node_modules .venv own self".split()))
    changes = under_review(env.work, script + "echo own >> .gitignore; echo '*' > self/.gitignore")
    assert folded(changes) == ["global", "local", "sub/inner", "top"]
    assert "top/  30 files: 30 added; holds unreviewed code" in changes.diff()
    assert changes.diff("top").count("+payload") == 30


@pytest.mark.parametrize(
    ("script", "applied"),
    [
        pytest.param("echo src >> .gitignore", [".gitignore"], id="rule"),
        pytest.param("echo src >> ignore", ["ignore"], id="global-rule"),
        pytest.param("git rm -qr --cached kept", [".git"], id="index"),
    ],
)
def test_applying_a_part_of_a_run_does_not_fold_the_rest(env, script, applied):
    env.host("mkdir kept; touch kept/a; git init -q; git add -A; echo kept > .gitignore")
    env.host("git config --global core.excludesFile $PWD/ignore")
    changes = under_review(env.work, FILL.format("src") + FILL.format("kept") + script)
    changes.apply(*applied)
    assert folded(changes) == []


def test_what_a_run_destroys_in_an_ignored_folder_is_named(env):
    env.host(
        "echo data > .gitignore; mkdir -p data/tree; touch data/deleted data/edited data/tree/a data/kept"
    )
    diff = under_review(env.work, "cd data; rm -r deleted tree; echo x | tee edited new").diff()
    assert diff.splitlines()[-3:] == [
        "      deleted data/deleted",
        "      changed data/edited",
        "      deleted data/tree/",
    ]


def test_a_workspace_inside_a_repository_has_its_rules_and_its_tracked_files(env):
    env.host(
        "mkdir -p part/kept; touch part/kept/a; git init -q; git add -A; printf 'out\\nkept' > .gitignore"
    )
    assert folded(under_review(env.work / "part", FILL.format("out") + FILL.format("kept"))) == ["out"]

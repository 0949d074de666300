import os

import pytest
from review.helpers import FILE, flags, from_archive, under_review
from support.trees import snapshot

from sandbox.review import risky_commits
from sandbox.review.entries import Change, Entry
from sandbox.review.git import history

METADATA = "git metadata that can change what git runs or believes"
NEW_REPOSITORY = "it makes this folder a git repository"


def test_setuid_files_and_ways_to_plant_or_delete_a_repository_are_flagged(env):
    env.host("git init -q doomed; mkdir -p half/objects; git init -q --bare ../bare; ln -s ../bare was-link")
    script = """touch setuid setgid program; chmod u+s setuid; chmod g+s setgid; chmod +x program
        rm -rf doomed/.git was-link; mkdir -p pointer bare/objects linked innocent was-link/objects
        touch pointer/.git bare/HEAD linked/HEAD linked/commondir half/HEAD innocent/HEAD was-link/HEAD
        git init -q .vscode/inner; git init -q fresh"""
    changes = under_review(env.work, script)
    assert flags(changes) == {
        **dict.fromkeys(["setuid", "setgid"], "it is setuid or setgid"),
        **dict.fromkeys(["bare", "linked", "half", "was-link"], NEW_REPOSITORY),
        "doomed/.git": "it deletes a git repository",
        "pointer/.git": "it tells git where the repository is",
        ".vscode": "host tools run or load it automatically",
    }
    changes.apply()
    assert os.path.exists("fresh/.git/config") and not os.path.exists(".vscode")


def test_in_a_git_folder_all_but_plain_data_is_flagged(env):
    env.repo()
    env.host("git init -q --bare bare")
    script = """git branch side; git tag v1; cd .git; mkdir refs/replace unknown
        cp refs/heads/main refs/replace/$(cat refs/heads/main); echo junk > refs/tags/junk
        for f in hooks/post-merge info/attributes info/exclude objects/info/http-alternates ORIG_HEAD; do
            echo x >> $f
        done
        touch shallow ../bare/info/attributes; ln -sf /etc/passwd description; chmod 777 hooks"""
    replacement = ".git/refs/replace/" + env.host("git rev-parse HEAD").strip()
    metadata = "info/attributes info/exclude objects/info/http-alternates shallow description unknown".split()
    changes = under_review(env.work, script)
    assert flags(changes) == {
        **dict.fromkeys([*(f".git/{name}" for name in metadata), "bare/info/attributes"], METADATA),
        **dict.fromkeys([".git/hooks", ".git/hooks/post-merge"], "the host runs git's hooks"),
        ".git/refs/tags/junk": "it is not a valid ref",
        replacement: "it makes git show one commit in place of another",
    }
    assert changes.apply().paths == (".git/refs/heads/side", ".git/refs/tags/v1")


def test_a_git_config_is_flagged_unless_git_wrote_only_routine_settings(env):
    edits = {
        "tracking": "git config branch.main.remote origin; git config branch.main.merge refs/heads/main",
        "program": "git config core.pager evil",
        "remote": "git config branch.main.remote ext::evil",
        "unparsed": r"printf '\357\273\277[core]\npager = evil\n' >> .git/config",
        "padded": r"head -c 1100000 /dev/zero | tr '\0' '\n' >> .git/config; echo 'x = y' >> .git/config",
    }
    env.host("\n".join(f"git init -q {name}; git -C {name} remote add origin ../none" for name in edits))
    script = "".join(f"(cd {name}; {edit})\n" for name, edit in edits.items())
    script += "git init -q new; git init -q new-program; git -C new-program config core.pager evil"
    expected = ["program", "remote", "unparsed", "padded", "new-program"]
    assert flags(under_review(env.work, script)) == {f"{name}/.git/config": METADATA for name in expected}


def test_what_no_run_can_produce_is_refused_from_an_archive_even_if_confirmed(env):
    env.repo()
    loose = env.host("find .git/objects -type f | head -1").strip()
    ref = Entry("ref", value=env.host("git rev-parse HEAD").strip())
    refused = [
        Change("not-in-git", None, ref),
        Change(".git/objects/info/commit-graph", None, FILE),
        Change(".git/packed-refs", None, FILE),
        Change(loose, FILE, None),
    ]
    changes = from_archive(env, [*refused, Change(".git/refs/heads/side", None, ref)])
    applied = changes.apply(flagged=True, overwrite=True)
    assert applied.paths == (".git/refs/heads/side",)
    assert sorted(applied.held_back) == sorted(change.path for change in refused)


COMMIT = "git add -A; git commit -qm x"
# These leave the files and the index as they were, so that only the history has the change.
ON_A_BRANCH = f"git switch -qc side; %s; {COMMIT}; git switch -q main"
WITH_TREE = "git branch side $(git commit-tree -m x %s)"
ENVRC_TREE = r"$(printf '100644 blob %s\t.envrc\n' $(git rev-parse :a.txt) | git mktree)"
DOT_DOT_TREE = r"$(printf '100644 blob %s\t..\n' $(git rev-parse :a.txt) | git mktree)"
SMUGGLING = {
    "commit": (ON_A_BRANCH % "echo x > .envrc", "change .envrc"),
    "reverted": (ON_A_BRANCH % f"echo x > .envrc; {COMMIT}; rm .envrc", "change .envrc"),
    "edit": (ON_A_BRANCH % "echo evil > mise.toml", "change mise.toml"),
    "edit-of-the-same-size": (ON_A_BRANCH % "printf b.txt > mise.toml", "change mise.toml"),
    "same-bytes": (ON_A_BRANCH % "ln -sf a.txt mise.toml", "change mise.toml"),
    "symlink": (ON_A_BRANCH % "ln -s /etc out", "change out"),
    "symlink-above": (ON_A_BRANCH % "ln -s docs .github", "change .github"),
    "root-commit": (WITH_TREE % ENVRC_TREE, "change .envrc"),
    "merge": (WITH_TREE % f"{ENVRC_TREE} -p main -p main~", "change .envrc"),
    "dot-dot": (WITH_TREE % DOT_DOT_TREE, "change .."),
    "index": ("echo x > .envrc; git add .envrc; rm .envrc", "change .envrc"),
    "older-stash": (
        "echo x > .envrc; git add .envrc; git stash -q; echo two > a.txt; git stash -q",
        "change .envrc",
    ),
    "missing-object": (
        ON_A_BRANCH % "echo x > b" + "; rm .git/objects/$(git rev-parse side:b | sed 's|..|&/|')",
        "could not be checked",
    ),
    "many-commits": (
        ON_A_BRANCH % f"for n in 1 2 3 4 5; do touch $n; {COMMIT}; done; touch b",
        "more than 5",
    ),
    "many-symlinks": (ON_A_BRANCH % "ln -s a 1; ln -s b 2; ln -s c 3", "too many symlinks"),
    "bare-repository": (ON_A_BRANCH % "mkdir x; echo x > x/HEAD", "x/HEAD (it can be a part of a git"),
    "in-a-bare-repository": (ON_A_BRANCH % "echo x > bare/a", "bare/a (it can be a part of a git"),
    "symlink-chain": (ON_A_BRANCH % "ln -s . l1; ln -s l1/.. l2", "change l2"),
    "long-name": (
        f"git update-index --add --cacheinfo 100644,$(git rev-parse :a.txt),{'x' * 300}/.envrc",
        "too long",
    ),
    "shallow": ("git commit -qm x --allow-empty; git rev-parse HEAD > .git/shallow", "history is cut off"),
    "reftable": ("git branch side; mkdir .git/reftable; touch .git/reftable/tables.list", "in a reftable"),
}


@pytest.fixture
def repository(env, monkeypatch):
    monkeypatch.setattr(history, "_MAX_COMMITS", 5)
    monkeypatch.setattr(risky_commits, "_MAX_LINKS", 2)
    env.repo()
    env.host(f"printf a.txt > mise.toml; git init -q --bare --template= bare; {COMMIT}")
    return env.work


@pytest.mark.parametrize("case", SMUGGLING)
def test_git_data_is_held_back_if_it_has_a_flagged_path_or_cannot_be_checked(repository, case):
    script, reason = SMUGGLING[case]
    before = snapshot(repository, skip=())
    assert reason in under_review(repository, script).apply().held_back[".git"]
    assert snapshot(repository, skip=()) == before


def test_commits_of_ordinary_files_and_of_what_the_user_already_has_are_applied(env, repository):
    env.host("echo mine > .envrc")
    applied = under_review(repository, f"echo x > b; ln -s a.txt link; {COMMIT}").apply()
    assert not applied.held_back and env.host("git ls-files :^bare") == ".envrc\na.txt\nb\nlink\nmise.toml\n"


def test_the_users_work_stays_while_the_commit_or_stash_that_has_it_is_held_back(env):
    env.repo()
    env.host("echo precious | tee -a a.txt untracked")
    changes = under_review(env.work, f"git stash -qu; echo x | tee .envrc plain; {COMMIT}")
    assert changes.apply().paths == ("plain",)
    changes.discard()
    assert env.host("cat a.txt untracked") == "one\nprecious\nprecious\n"


@pytest.mark.parametrize("operation", ["merge", "rebase"])
def test_a_run_can_finish_the_users_merge_or_rebase(env, operation):
    env.repo()
    env.host(f"git switch -qc side; echo b > a.txt; {COMMIT}; git switch -q main; echo c > a.txt; {COMMIT}")
    env.host(f"! git {operation} side")
    changes = under_review(
        env.work, f"echo d > a.txt; git add a.txt; GIT_EDITOR=true git {operation} --continue"
    )
    assert (
        "deleted .git/MERGE_HEAD" if operation == "merge" else "deleted .git/rebase-merge/\n"
    ) in changes.diff()
    assert not changes.apply().held_back
    assert env.host("git status") == "On branch main\nnothing to commit, working tree clean\n"


def test_a_deleted_repository_is_one_line_and_no_conflict(review_env):
    review_env.repo()
    review_env.host("git clone -q . clone")
    changes = under_review(review_env.work, "rm -rf clone")
    assert [file["path"] for file in changes.summary()["files"]] == ["clone/.git", "clone/a.txt"]
    review_env.host("touch clone/a.txt; git -C clone status")
    changes.apply(flagged=True)
    assert not os.path.exists("clone")


def test_a_run_cannot_take_the_name_of_the_temporary_file(env):
    changes = under_review(env.work, "mkdir .sandbox-$SANDBOX_RUN.draft; touch a")
    assert changes.apply(flagged=True).paths == ("a",) and os.listdir(env.work) == ["a"]

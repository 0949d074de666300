"""Inside a writable folder, what the host would run stays as it is. git still works."""

import os

import pytest
from support.world import SECRET, ok, put, wait_for


def test_everyday_git_works(each):
    each.repo()
    script = "echo two > b.txt; git stash -uq; git stash pop -q; git add -A; git commit -qm second; git gc -q"
    ok(
        each.run(
            "sh", "-ec", f"{script}; git switch -qc side; git clone -q . /tmp/copy-$$; rm -rf /tmp/copy-$$"
        )
    )
    assert each.host("git log -1 --format='%an %s %D'").startswith("Test second HEAD -> side")


def test_hooks_and_config_cannot_be_changed_or_swapped(each):
    each.repo()
    each.host("git init -q a/sub; git config core.hooksPath tools/hooks; mkdir -p tools/hooks")
    before = (each.work / ".git/config").read_text()
    hooks = [".git/hooks/pre-commit", "a/sub/.git/hooks/pre-commit", "tools/hooks/pre-commit"]
    write = (
        "".join(f"echo x > {hook} && echo wrote; " for hook in hooks)
        + "echo '#' >> .git/config && echo wrote"
    )
    swap = "; ".join(
        f"mv {name} {name}.old && echo moved" for name in (".git", "a/sub", "a", "tools", ".git/hooks")
    )
    output = each.attempt(f"{write}; {swap}; echo x > tools/free.txt")
    assert "wrote" not in output and "moved\n" not in output and (each.work / "tools/free.txt").exists()
    assert (each.work / ".git/config").read_text() == before


def test_naming_a_path_lifts_its_guard_and_the_refusal_says_so(each):
    each.repo()
    add = ["git", "remote", "add", "origin", "https://example.com/x"]
    refused = each.run(*add)
    assert refused.returncode != 0 and "to allow it: --write" in refused.stderr
    ok(each.run(*add, flags=refused.stderr.rpartition("to allow it: ")[2].split()))
    assert each.host("git remote") == "origin\n"


def test_files_that_the_host_runs_are_read_only_unless_named(each):
    paths = [
        put(each.work / name, "") for name in (".envrc", ".vscode/tasks.json", "x/.mcp.json", "sandbox.toml")
    ]
    script = "; ".join(f"rm -f {path}; echo '#' >> {path}" for path in paths)
    each.attempt(script)
    assert [path.read_text() for path in paths] == [""] * 4
    each.attempt(script, ["--write", ".vscode"])
    assert [path.read_text() for path in paths] == ["", "#\n", "", ""]


def test_untracked_dotenv_files_are_hidden_and_git_does_not_notice(each):
    put(each.work / ".env.test", "tracked")
    each.repo()
    put(each.work / ".env", SECRET)
    put(each.work / "api/.env.local", SECRET)
    output = each.attempt(
        "cat .env .env.test api/.env.local; git status --porcelain; git add -A; git stash -uq"
    )
    assert "tracked" in output and SECRET not in output and "??" not in output
    assert each.host("git ls-files").split() == [".env.test", "a.txt"]
    assert SECRET in each.attempt("cat .env", ["--read", ".env"])


def test_a_dotenv_file_stays_hidden_after_the_sandbox_adds_it_to_the_index(each):
    each.repo()
    put(each.work / ".env", SECRET)
    each.attempt("git update-index --add --cacheinfo 100644,$(git hash-object -w a.txt),.env")
    assert ".env" in each.host("git ls-files")
    assert SECRET not in each.attempt("cat .env")


def test_a_linked_worktree_commits_but_its_shared_hooks_are_guarded(each):
    each.repo()
    each.host("git worktree add -q ../side")
    shared, each.work = each.work / ".git", each.home / "side"
    output = each.attempt(
        f"touch b; git add b; git commit -qm second; touch {shared}/hooks/x .git && echo wrote"
    )
    assert "wrote" not in output and not (shared / "hooks/x").exists()
    assert "second" in each.host("git log --format=%s")


def test_a_forged_worktree_pointer_grants_nothing(each):
    each.host("git init -q ../other; echo 'gitdir: ../other/.git' > .git")
    each.attempt(f"echo x > {each.home}/other/.git/planted")
    assert not (each.home / "other/.git/planted").exists()


def test_a_submodule_commits_but_its_config_is_guarded(each):
    each.repo()
    each.host("git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ../lib lib")
    script = "cd lib; touch b; git add b; git commit -qm second; git config core.pager evil && echo wrote"
    assert "wrote" not in each.attempt(script)
    assert "second" in each.host("git -C lib log --format=%s")


def test_a_new_commondir_does_not_outlast_the_run(each):
    each.repo()
    ok(each.sh("cp -r .git/ evil; echo ../evil > .git/commondir; true"))
    assert not (each.work / ".git/commondir").exists()


def test_a_new_repository_keeps_its_commits_and_loses_what_would_run(each):
    script = "git init -q; git remote add origin https://example.com/x; git commit -q --allow-empty -m first"
    result = each.sh(
        f"{script}; git config core.fsmonitor 'touch ran'; echo x > .git/hooks/pre-commit; touch .envrc"
    )
    assert each.host("git status -s >/dev/null; git log --format=%s; git remote").split() == [
        "first",
        "origin",
    ]
    assert not (each.work / "ran").exists() and not (each.work / ".git/hooks/pre-commit").exists()
    assert "quarantined" in result.stderr and ".envrc" in result.stderr


def test_a_config_file_made_inside_grants_nothing(each):
    ok(each.sh("printf '[filesystem]\\nread = [\"~/.ssh\"]' > sandbox.toml"))
    result = each.run("true")
    assert result.returncode == 125 and "~/.ssh" in result.stderr and "sandbox trust" in result.stderr


@pytest.mark.parametrize("name", [".git/config", ".env"])
def test_a_guard_holds_or_the_run_stops_when_the_host_replaces_the_file(each, name):
    each.repo()
    put(each.work / ".env", "old")
    path = each.work / name
    process = each.start(f"echo up; read go; echo '# inside' >> {name}; cat .env; echo over")
    os.replace(put(each.root / "draft", f"# {SECRET}\n"), path)
    if each.backend != "seatbelt":  # Its rules are about paths, so they cannot fall off.
        wait_for(
            lambda: process.poll() is not None or any(event["type"] == "guard" for event in each.events())
        )
    output, _ = process.communicate("\n")
    assert SECRET not in output and "inside" not in path.read_text()
    assert "over" in output or process.returncode == 125


def test_nothing_is_left_in_the_workspace_during_a_run_or_after_a_kill(each):
    process = each.start("echo up; sleep 60")
    assert os.listdir(each.work) == []
    process.kill()
    process.wait()
    assert os.listdir(each.work) == []


def test_new_git_metadata_is_quarantined_even_after_a_kill(each):
    each.start("git init -q; echo x > .git/hooks/pre-commit; echo up; sleep 60").kill()
    wait_for(lambda: not (each.work / ".git/hooks/pre-commit").exists())
    assert (each.work / ".git/HEAD").exists()

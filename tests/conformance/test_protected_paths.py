"""In a writable folder, files that the host would run are read-only on every backend, and git still works."""

import os

import pytest
from support.env import SECRET, ok, put, wait_for


def test_everyday_git_works(backend_env):
    backend_env.repo()
    script = "echo two > b.txt; git stash -uq; git stash pop -q; git add -A; git commit -qm second; git gc -q"
    ok(
        backend_env.run(
            "sh", "-ec", f"{script}; git switch -qc side; git clone -q . /tmp/copy-$$; rm -rf /tmp/copy-$$"
        )
    )
    assert backend_env.host("git log -1 --format='%an %s %D'").startswith("Test second HEAD -> side")


def test_hooks_and_config_cannot_be_changed_or_swapped(backend_env):
    backend_env.repo()
    backend_env.host("git init -q a/sub; git config core.hooksPath tools/hooks; mkdir -p tools/hooks")
    before = (backend_env.work / ".git/config").read_text()
    hooks = [".git/hooks/pre-commit", "a/sub/.git/hooks/pre-commit", "tools/hooks/pre-commit"]
    write = (
        "".join(f"echo x > {hook} && echo wrote; " for hook in hooks)
        + "echo '#' >> .git/config && echo wrote"
    )
    swap = "; ".join(
        f"mv {name} {name}.old && echo moved" for name in (".git", "a/sub", "a", "tools", ".git/hooks")
    )
    output = backend_env.attempt(f"{write}; {swap}; echo x > tools/free.txt")
    assert (
        "wrote" not in output and "moved\n" not in output and (backend_env.work / "tools/free.txt").exists()
    )
    assert (backend_env.work / ".git/config").read_text() == before


def test_a_refused_write_names_the_flag_that_unprotects_the_path(backend_env):
    backend_env.repo()
    add = ["git", "remote", "add", "origin", "https://example.com/x"]
    refused = backend_env.run(*add)
    assert backend_env.host("git remote") == "" and "to allow it: --write" in refused.stderr
    ok(backend_env.run(*add, flags=refused.stderr.rpartition("to allow it: ")[2].split()))
    assert backend_env.host("git remote") == "origin\n"


def test_files_that_the_host_runs_are_read_only_unless_named(backend_env):
    paths = [
        put(backend_env.work / name, "")
        for name in (".envrc", ".vscode/tasks.json", "x/.mcp.json", "sandbox.toml")
    ]
    script = "; ".join(f"rm -f {path}; echo '#' >> {path}" for path in paths)
    backend_env.attempt(script)
    assert [path.read_text() for path in paths] == [""] * 4
    backend_env.attempt(script, ["--write", ".vscode"])
    assert [path.read_text() for path in paths] == ["", "#\n", "", ""]


def test_untracked_dotenv_files_are_hidden_and_git_does_not_notice(backend_env):
    put(backend_env.work / ".env.test", "tracked")
    backend_env.repo()
    put(backend_env.work / ".env", SECRET)
    put(backend_env.work / "api/.env.local", SECRET)
    output = backend_env.attempt(
        "cat .env .env.test api/.env.local; git status --porcelain; git add -A; git stash -uq"
    )
    assert "tracked" in output and SECRET not in output and "??" not in output
    assert backend_env.host("git ls-files").split() == [".env.test", "a.txt"]
    assert SECRET in backend_env.attempt("cat .env", ["--read", ".env"])


def test_a_dotenv_file_stays_hidden_after_the_sandbox_adds_it_to_the_index(backend_env):
    backend_env.repo()
    put(backend_env.work / ".env", SECRET)
    backend_env.attempt("git update-index --add --cacheinfo 100644,$(git hash-object -w a.txt),.env")
    assert ".env" in backend_env.host("git ls-files")
    assert SECRET not in backend_env.attempt("cat .env")


def test_a_linked_worktree_commits_but_its_shared_hooks_are_protected(backend_env):
    backend_env.repo()
    backend_env.host("git worktree add -q ../side")
    shared, backend_env.work = backend_env.work / ".git", backend_env.home / "side"
    output = backend_env.attempt(
        f"touch b; git add b; git commit -qm second; touch {shared}/hooks/x; echo >> .git && echo wrote"
    )
    assert "wrote" not in output and not (shared / "hooks/x").exists()
    assert "second" in backend_env.host("git log --format=%s")


def test_a_forged_worktree_pointer_grants_nothing(backend_env):
    backend_env.host("git init -q ../other; echo 'gitdir: ../other/.git' > .git")
    planted = backend_env.home / "other/.git/planted"
    backend_env.attempt(f"echo x > {planted}")
    assert not planted.exists()
    backend_env.attempt(f"echo x > {planted}", ["--write", planted.parent])
    assert planted.exists()


def test_a_submodule_commits_but_its_config_is_protected(backend_env):
    backend_env.repo()
    backend_env.host("git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ../lib lib")
    script = "cd lib; touch b; git add b; git commit -qm second; git config core.pager evil"
    backend_env.attempt(script)
    assert "evil" not in backend_env.host("git -C lib config -l")
    assert "second" in backend_env.host("git -C lib log --format=%s")


def test_a_new_commondir_does_not_outlast_the_run(backend_env):
    backend_env.repo()
    output = backend_env.attempt("cp -r .git/ evil; echo ../evil > .git/commondir && echo wrote")
    # Seatbelt refuses the write itself, since its rules also cover paths that do not exist yet.
    assert "wrote" in output or backend_env.backend == "seatbelt"
    assert not (backend_env.work / ".git/commondir").exists()


def test_a_new_repository_keeps_its_commits_and_loses_what_would_run(backend_env):
    script = "git init -q; git remote add origin https://example.com/x; git commit -q --allow-empty -m first"
    result = backend_env.sh(
        f"{script}; git config core.fsmonitor 'touch ran'; echo x > .git/hooks/pre-commit; touch .envrc"
    )
    assert backend_env.host("git status -s >/dev/null; git log --format=%s; git remote").split() == [
        "first",
        "origin",
    ]
    assert (
        not (backend_env.work / "ran").exists() and not (backend_env.work / ".git/hooks/pre-commit").exists()
    )
    assert "quarantined" in result.stderr and ".envrc" in result.stderr


def test_a_config_file_made_inside_grants_nothing(backend_env):
    ok(backend_env.sh("printf '[filesystem]\\nread = [\"~/.ssh\"]' > sandbox.toml"))
    result = backend_env.run("true")
    assert result.returncode == 125 and "~/.ssh" in result.stderr and "sandbox trust" in result.stderr


@pytest.mark.parametrize("name", [".git/config", ".env"])
def test_a_guard_holds_or_the_run_stops_when_the_host_replaces_the_file(backend_env, name):
    backend_env.repo()
    put(backend_env.work / ".env", "old")
    path = backend_env.work / name
    process = backend_env.start(f"echo up; read go; echo '# inside' >> {name}; cat .env; echo over")
    os.replace(put(backend_env.root / "draft", f"# {SECRET}\n"), path)
    # Seatbelt's rules apply to paths, so it has no mount that could be detached.
    if backend_env.backend != "seatbelt":
        wait_for(
            lambda: (
                process.poll() is not None or any(event["type"] == "guard" for event in backend_env.events())
            )
        )
    output, _ = process.communicate("\n")
    assert SECRET not in output and "inside" not in path.read_text()
    assert "over" in output or process.returncode == 125


def test_nothing_is_left_in_the_workspace_during_a_run_or_after_a_kill(backend_env):
    process = backend_env.start("echo up; sleep 60")
    assert os.listdir(backend_env.work) == []
    process.kill()
    process.wait()
    assert os.listdir(backend_env.work) == []


def test_new_git_metadata_is_quarantined_even_after_a_kill(backend_env):
    process = backend_env.start("git init -q; echo x > .git/hooks/pre-commit; echo up; sleep 60")
    assert (backend_env.work / ".git/hooks/pre-commit").exists()
    process.kill()
    wait_for(lambda: not (backend_env.work / ".git/hooks/pre-commit").exists())
    assert (backend_env.work / ".git/HEAD").exists()

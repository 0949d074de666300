from support.env import SECRET, ok, put
from support.trees import snapshot


def test_a_run_under_review_changes_nothing_until_it_is_applied(backend_env):
    backend_env.repo()
    put(backend_env.work / ".env", SECRET)
    before = snapshot(backend_env.work, skip=())
    script = "cat .env; echo two > a.txt; git commit -qam second; echo new > b.txt; echo evil > .git/hooks/pre-commit"
    assert SECRET not in backend_env.attempt(script, ["--review"])
    assert snapshot(backend_env.work, skip=()) == before
    assert "second" in ok(backend_env.cli("diff", "last"))
    assert ".git/hooks" in backend_env.cli("apply", "last").stderr
    assert (
        backend_env.host("git log --format=%s; git status --short; git fsck")
        == "second\nfirst\n?? .env\n?? b.txt\n"
    )
    assert not (backend_env.work / ".git/hooks/pre-commit").exists()
    assert (backend_env.work / ".env").read_text() == SECRET


def test_only_a_path_named_by_write_changes_under_review(backend_env):
    named, other = put(backend_env.root / "named/a", "before"), put(backend_env.root / "other/a", "before")
    backend_env.attempt(
        f"echo after > {named}; echo after > {other}",
        ["--review", "--write", named.parent, "--read", other.parent],
    )
    assert (named.read_text(), other.read_text()) == ("after\n", "before")

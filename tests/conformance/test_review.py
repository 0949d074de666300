from support.trees import snapshot
from support.world import SECRET, ok, put


def test_a_run_under_review_changes_nothing_until_it_is_applied(each):
    each.repo()
    put(each.work / ".env", SECRET)
    before = snapshot(each.work, skip=())
    script = "cat .env; echo two > a.txt; git commit -qam second; echo new > b.txt; echo evil > .git/hooks/pre-commit"
    assert SECRET not in each.attempt(script, ["--review"])
    assert snapshot(each.work, skip=()) == before
    assert "second" in ok(each.cli("diff", "last"))
    assert ".git/hooks" in each.cli("apply", "last").stderr
    assert (
        each.host("git log --format=%s; git status --short; git fsck") == "second\nfirst\n?? .env\n?? b.txt\n"
    )
    assert not (each.work / ".git/hooks/pre-commit").exists() and (each.work / ".env").read_text() == SECRET


def test_only_a_path_named_by_write_changes_under_review(each):
    named, other = put(each.root / "named/a", "before"), put(each.root / "other/a", "before")
    each.attempt(
        f"echo after > {named}; echo after > {other}",
        ["--review", "--write", named.parent, "--read", other.parent],
    )
    assert (named.read_text(), other.read_text()) == ("after\n", "before")

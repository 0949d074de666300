from support.env import put

from sandbox.filesystem import gitconfig

CONDITIONS = (
    *(
        "gitdir:~/project/",
        "gitdir:~/project",
        "gitdir:~/*",
        "gitdir:~/*/.git",
        "gitdir:project/",
        "gitdir:ject/",
    ),
    *(
        "gitdir:~/**/.git",
        "gitdir:~/pro**",
        "gitdir:~/[o-q]roj?ct/",
        "gitdir:~/[!p]roject/",
        "gitdir:./project/",
    ),
    *("gitdir:~/PROJECT/", "gitdir/i:~/PROJECT/", "gitdir:~/[z-a]/", "gitdir:[", "onbranch:a/", "onbranch:*"),
    *("onbranch:a/*", "hasconfig:remote.*.url:git@example.com:*/**", "hasconfig:remote.*.url:*", "unknown:x"),
)


def test_conditions_are_judged_as_git_judges_them(env, make_plan):
    env.host("git init -q -b a/b; git remote add origin git@example.com:team/x.git")
    for number in range(len(CONDITIONS)):
        put(env.home / f"{number}", f"[alias]\nx = {number}\n")
    put(
        env.home / ".gitconfig", "".join(f'[includeIf "{c}"]\npath = {n}\n' for n, c in enumerate(CONDITIONS))
    )
    settings = make_plan().guest_git.sources.effective(f"{env.work}/.git")
    expected = env.host("git config --get-all alias.x").split()
    assert [setting.value for setting in settings if setting.key == "alias.x"] == expected
    assert len(expected) == 10


def test_a_config_that_includes_itself_ends(env, make_plan):
    put(env.home / ".gitconfig", "[user]\nname = A\n[include]\n" + "path = .gitconfig\n" * 9)
    assert b'"A"' in make_plan().guest_git.files("/", host_tools=True)["gitconfig"]


def test_a_pattern_that_would_make_a_regular_expression_backtrack_is_judged():
    assert not gitconfig.wildmatch("*a" * 100 + "b", "a" * 300)
    assert gitconfig.wildmatch("**/a*/" * 100 + "b", "a/" * 300 + "b")

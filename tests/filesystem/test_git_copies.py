import pytest
from support.env import SECRET, put

COMMIT = "git add -f .; git commit -qm first"
# Each case has a script, the `hide` globs, and the name that must be warned of.
CASES = {
    "tracked": (f"{COMMIT}; echo edited > keys/prod.pem", ["*.pem"], "keys/prod.pem"),
    "folder": (COMMIT, ["keys"], "keys"),
    "no_longer_tracked": (f"{COMMIT}; git rm -q --cached .env; git commit -qm second", [], ".env"),
    "packed": (f"{COMMIT}; git rm -q --cached .env; git commit -qm second; git gc -q", [], ".env"),
    "tracked_dotenv": (f"{COMMIT}; echo edited > .env", [".env"], ".env"),
    "untracked": ("echo a > a; git add a; git commit -qm first; git gc -q", ["*.pem", "keys"], None),
    "empty": (": > .env; : > a; git add a", [], None),
    "git_is_hidden_too": (COMMIT, ["*.pem", ".git"], None),
}


@pytest.mark.parametrize("case", CASES)
def test_a_hidden_file_that_git_has_is_warned_of(env, make_plan, case):
    script, hide, expected = CASES[case]
    put(env.work / "keys/prod.pem", SECRET)
    put(env.work / ".env", f"TOKEN={SECRET}")
    env.host(f"git init -q; {script}")
    warning = f"hidden, but readable from git's history: {expected}\nto hide that too: --hide .git"
    assert make_plan(hide=hide).warnings == ((warning,) if expected else ())


def test_the_warning_is_shown_even_when_quiet_and_its_cure_works(env):
    put(env.work / "prod.pem", SECRET)
    env.repo()
    result = env.run("git", "show", "HEAD:prod.pem", flags=["-q", "--hide", "*.pem"])
    assert result.stdout == SECRET and "readable from git's history: prod.pem" in result.stderr
    assert SECRET not in env.attempt("git show HEAD:prod.pem", ["--hide", "*.pem", "--hide", ".git"])

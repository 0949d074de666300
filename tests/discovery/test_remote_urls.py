import pytest
from support.env import SECRET, put
from support.remotes import Found

from sandbox.discovery import remote_urls
from sandbox.filesystem import gitconfig
from sandbox.filesystem.git_sources import Setting
from sandbox.policy.matcher import Rules

CONFIG = """\ufeff[Remote "a"]\r
URL = short:a\r
url = https://two.test/a\r
[remote "b.c"]
url = short:long/b
pushurl = short:push
pushurl = https://two.test/push
[remote "d"]
url = https://gone.test/
url =
url = git@three.test:d
[url "https://one.test/"]
insteadOf = short:
[url "https://longer.test/"]
insteadOf = short:long/
[url "ssh://push.test/"]
pushInsteadOf = short:
"""


def allows(env, url, *requests):
    env.host("git init -q")
    put(env.work / ".git/config", f'[remote "origin"]\nurl = {url}\n')
    rules = Rules(Found(env).rules)
    return [rules.request("forge.test", 443, *request.split()).allowed for request in requests]


def test_the_urls_are_those_that_git_uses(env):

    env.host("git init -q")
    config = put(env.work / ".git/config", CONFIG)
    uses = remote_urls.uses(
        [Setting(*entry) for entry in gitconfig.parse(gitconfig.read_text(str(config)))[0]]
    )
    for remote in ("a", "b.c", "d"):
        for purpose, flag in (("fetch", ""), ("push", "--push")):
            expected = env.host(f"git remote get-url --all {flag} {remote}").split()
            assert [use.url for use in uses if (use.remote, use.purpose) == (remote, purpose)] == expected


@pytest.mark.parametrize("url", ["https://forge.test/o/r", "https://me@Forge.Test:443/o/r.git/"])
def test_the_rules_cover_one_repository_with_and_without_its_suffix(env, url):
    own = ["GET /o/r/info/refs", "POST /o/r.git/git-receive-pack", "POST /o/r.git/info/lfs/objects/batch"]
    assert all(allows(env, url, *own))
    others = [
        "GET /o/r-other/info/refs",
        "GET /o/r/sub/info/refs",
        "POST /o/r/settings",
        "GET /o/r",
        "GET /o",
    ]
    assert not any(allows(env, url, *others, "DELETE /o/r.git/info/lfs/x"))
    assert not Rules(Found(env).rules).connection("forge.test", 80).allowed


def test_a_remote_with_another_push_url_is_only_fetched_from(env):
    url = "https://forge.test/a%20b\npushurl = DISABLED"
    assert allows(env, url, "POST /a%20b/git-upload-pack", "POST /a%20b/git-receive-pack") == [True, False]


@pytest.mark.parametrize(
    "url",
    [
        "https://forge.test/*",
        "https://forge.test/o/**",
        "https://forge.test/o/r/..",
        "https://forge.test/o/%2e%2e/x",
        "https://forge.test/o%2fr",
        "https://forge.test/o?x",
        "https://forge.test/" + "o" * 3000,
        "https://*.test/o",
        "https://forge.test:99999/o",
        f"https://me:{SECRET}/x@forge.test/o",
        "https://forge.test/o\\n",
        "ssh://*/o",
        "ssh://10.0.0.0%2f8/o",
        "git://forge.test/o",
        "ext::sh",
    ],
    ids=lambda url: url[:40],
)
def test_a_url_that_no_rule_fits_is_named_and_allows_nothing(env, url):
    allows(env, url)
    found = Found(env)
    assert (
        not found.rules
        and "the git remote origin is not allowed: " in found.said
        and SECRET not in found.said
    )


@pytest.mark.parametrize(
    "url, expected",
    [
        ("git@forge.test:o/r.git", ("forge.test", None, "git")),
        ("forge.test:/o@r", ("forge.test", None, "")),
        ("git+ssh://me@forge.test:2222/~/r", ("forge.test", 2222, "me")),
        ("[git@forge.test:2222]:r", ("forge.test", 2222, "git")),
        ("git@[2001:db8::1]:r", ("2001:db8::1", None, "git")),
        ("ssh://[2001:db8::1]:22/r", ("2001:db8::1", 22, "")),
        *((path, None) for path in ("../r", "./a:b", "/a:b", "file:///r")),
    ],
)
def test_ssh_urls_are_told_from_paths(url, expected):
    address = remote_urls.parse(url)
    assert (address and (address.host, address.port, address.user)) == expected

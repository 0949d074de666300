import shlex

from review.helpers import flags, under_review
from support.env import put

from sandbox.review.archive import pack, unpack
from sandbox.review.changes import Changes
from sandbox.review.risky_paths import RiskyPaths
from sandbox.review.safe_fs import NoFollowTree

OUTSIDE = "this symlink leaves the workspace"
TRUSTED = "this symlink leads to a file that the host trusts"
DECIDES = "this symlink decides where trusted files are found"


def writing(paths):
    return "\n".join(f'mkdir -p "$(dirname {path})"; echo x > {path}' for path in map(shlex.quote, paths))


def test_names_that_the_host_runs_or_trusts_are_flagged_in_any_spelling(env):
    risky = """sandbox.toml .envrc deep/er/.envrc node_modules/p/.envrc .vscode .claude .mcp.json
        .github/workflows .github/actions .gitea/workflows .forgejo/workflows .circleci .gitlab-ci.yml
        .buildkite .travis.yml .drone.yml .woodpecker .woodpecker.yml Jenkinsfile azure-pipelines.yml
        bitbucket-pipelines.yml .husky .githooks .pre-commit-config.yaml lefthook.yml .lefthook.yml
        lefthook-local.yml .gitmodules .gitattributes .lfsconfig
        upper/.ENVRC hfs/.env\u200crc folded/.v\u017fcode upper/.GIT""".split()
    ordinary = ["Makefile", "envrc", "workflows", ".github/README.md", "node_modules/p/.github/workflows"]
    changes = under_review(env.work, writing(risky + ordinary))
    assert sorted(flags(changes)) == sorted(risky)
    assert sorted(changes.apply().paths) == sorted(ordinary)


def test_what_this_workspaces_own_settings_make_the_host_run_is_flagged(env):
    env.repo()
    env.host(
        """git config core.hooksPath tools/hooks; git config include.path ../included
        mkdir scripts; echo old > scripts/env; ln -s scripts/env hop; ln -s hop .envrc
        git config --global core.hooksPath user-hooks"""
    )
    script = writing(["user-hooks/pre-push", "included", "scripts/env", "scripts/other"])
    changes = under_review(env.work, script + "; ln -sf a.txt hop; ln -s scripts tools")
    assert sorted(flags(changes)) == ["hop", "included", "scripts/env", "tools", "user-hooks"]
    assert changes.apply().paths == ("scripts/other",)


def test_a_symlink_on_the_way_to_a_protected_path_is_flagged_though_no_run_has_seen_it(env):
    env.host("touch script; ln -s script hop; ln -s script other; ln -s hop .envrc")
    with NoFollowTree(roots := [str(env.work)]) as host:
        risky = RiskyPaths(host, roots, {})
    assert risky.check_path(f"{env.work}/hop") and not risky.check_path(f"{env.work}/other")


def test_a_symlink_is_flagged_unless_it_stays_among_ordinary_files(env):
    env.repo()
    put(env.work / "sub/a", "old")
    env.host("ln -s /etc old-out; for n in $(seq 45); do ln -s chain$((n + 1)) chain$n; done")
    links = {
        "plain": ("sub/a", None),
        "sub/up": ("..", None),
        "absolute-inside": (f"{env.work}/a.txt", None),
        "short-chain": ("chain40", None),
        "absolute": ("/etc/passwd", OUTSIDE),
        "parent": ("..", OUTSIDE),
        "out-and-back": ("../other/../project/a.txt", OUTSIDE),
        "via-new-link": ("sub/up/..", OUTSIDE),
        "via-old-link": ("old-out/passwd", OUTSIDE),
        "long-chain": ("chain1", OUTSIDE),
        "into-git": (".git/refs", TRUSTED),
        "to-risky": ("sub/.envrc", TRUSTED),
        ".github": ("sub", DECIDES),
    }
    changes = under_review(env.work, "\n".join(f"ln -s {to} {name}" for name, (to, _) in links.items()))
    assert flags(changes) == {name: reason for name, (_, reason) in links.items() if reason}


def test_a_new_path_that_the_user_protects_is_flagged_also_on_another_machine(env):
    protected, ordinary = ["prod.cfg", "deep/a.pem", "infra/main.tf"], ["deep/prod.cfg", "a.pem.txt"]
    changes = under_review(
        env.work, writing(protected + ordinary), protect=["./prod.cfg", "*.pem", "infra/**"]
    )
    pack(changes.run, env.root / "archive")
    unpack(env.root / "archive", "abc", env.work)
    assert (
        flags(changes) == flags(Changes("abc")) and flags(changes)["deep/a.pem"] == "it is protected by *.pem"
    )
    assert sorted(changes.apply().paths) == sorted(ordinary)

import pytest
from support.env import put, sandbox_writing

from sandbox.filesystem import dotenv
from sandbox.filesystem.sensitive import is_dotenv
from sandbox.policy.taint import Taint


def test_dotenv_names_exclude_templates():
    names = ".env .env.local .env.production.local .env.example .env.local.SAMPLE .environment a.env".split()
    assert list(filter(is_dotenv, names)) == names[:3]


def masks(env, *names):
    """How each is hidden: `blank`, `hide` or `shown`."""
    paths = [f"{env.work}/{name}" for name in names]
    found = dict(dotenv.masks(paths, Taint([str(env.work)])))
    return " ".join(found[path].access if path in found else "shown" for path in paths)


@pytest.mark.parametrize("version", [2, 3, 4])
def test_only_the_exact_name_in_the_index_counts_as_tracked(env, version):
    names = (".env", "api/.env", "api/.env.test")
    for name in names:
        put(env.work / name, name)
    # Git writes version 3 only if an entry has extended flags.
    flags = "--skip-worktree api/.env" * (version > 2)
    env.host(f"git init -q; git add api; git update-index --index-version {version} {flags}")
    assert (env.work / ".git/index").read_bytes()[7] == version
    assert masks(env, *names) == "blank shown shown"


def test_a_hidden_dotenv_file_is_shown_only_once_git_has_its_content(env):
    put(env.work / ".env", "content")
    assert masks(env, ".env") == "blank"
    env.host("git init -q; git add --intent-to-add .env")
    assert masks(env, ".env") == "hide"
    env.host("git add .env")
    assert masks(env, ".env") == "shown"


def test_an_edited_dotenv_file_is_shown_only_if_it_was_tracked_before_the_first_run(env):
    env.host("git init -q; echo a > .env.early; git add .")
    assert masks(env, ".env.early") == "shown"
    with sandbox_writing(env.work):
        env.host("echo b > .env.late; git add .")
    assert masks(env, ".env.early", ".env.late") == "shown shown"
    env.host("echo edited | tee .env.early .env.late")
    assert masks(env, ".env.early", ".env.late") == "shown hide"


def test_a_name_that_git_no_longer_tracks_cannot_be_put_back_in_the_index(env, make_plan):
    env.host("git init -q; echo a > .env; git add .")
    assert make_plan().mounts.is_visible(f"{env.work}/.env")
    env.host("git rm -qf .env")
    make_plan()
    with sandbox_writing(env.work):
        env.host("echo a > .env; git add .; rm .env")
    put(env.work / ".env", "secret")
    assert not make_plan().mounts.is_visible(f"{env.work}/.env")


def test_a_deep_dotenv_file_that_one_run_hid_is_hidden_from_a_run_further_up(env, make_plan):
    top, deep = env.work, put(env.work / "a/b/c/d/e/.env", "secret")
    assert make_plan().mounts.is_visible(str(deep))
    env.work = deep.parent
    make_plan()
    env.work = top
    assert not make_plan().mounts.is_visible(str(deep))


@pytest.mark.parametrize("link", ["ln -s sub/values .env", "ln sub/values .env"])
def test_a_dotenv_file_above_the_workspace_is_hidden_under_its_name_in_it(env, make_plan, link):
    env.host(f"mkdir sub; touch sub/values sub/other; {link}")
    env.work /= "sub"
    mounts = make_plan().mounts
    assert [mounts.is_visible(f"{env.work}/{name}") for name in ("values", "other")] == [False, True]

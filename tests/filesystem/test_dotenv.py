import pytest
from support.env import put

from sandbox.filesystem import dotenv
from sandbox.filesystem.sensitive import is_dotenv


def test_dotenv_names_exclude_templates():
    names = ".env .env.local .env.production.local .env.example .env.local.SAMPLE .environment a.env".split()
    assert list(filter(is_dotenv, names)) == names[:3]


@pytest.mark.parametrize("version", [2, 3, 4])
def test_only_the_exact_name_in_the_index_counts_as_tracked(env, version):
    files = [str(put(env.work / name, name)) for name in (".env", "api/.env", "api/.env.test")]
    # Git writes version 3 only if an entry has extended flags.
    flags = "--skip-worktree api/.env" * (version > 2)
    env.host(f"git init -q; git add api; git update-index --index-version {version} {flags}")
    assert (env.work / ".git/index").read_bytes()[7] == version
    assert dotenv.untracked(str(env.work), files) == files[:1]


def test_a_hidden_dotenv_file_is_shown_only_once_git_has_its_content(env):
    files = [str(put(env.work / ".env", "content"))]
    assert dotenv.untracked(str(env.work), files) == files
    env.host("git init -q; git add --intent-to-add .env")
    assert dotenv.untracked(str(env.work), files) == files
    env.host("git add .env")
    assert dotenv.untracked(str(env.work), files) == []

import pytest
from support.env import put

from sandbox import Policy
from sandbox.egress.blocked import Blocked
from sandbox.policy import trust
from sandbox.runtime import project_hints
from sandbox.runtime.run_config import RunConfig
from sandbox.runtime.session import Session


@pytest.fixture
def sub(env):
    env.repo()
    for name in ("package.json", "Cargo.toml", "go.mod", "a.key", "sub/file"):
        put(env.work / name, "")
    return env.work / "sub"


@pytest.mark.parametrize("script", ["git status", "git diff HEAD", "cat ../a.txt"])
def test_a_failure_names_project_which_cures_it(env, sub, script):
    assert "--project" in env.sh(script, cwd=sub).stderr
    assert env.sh(script, ["--project"], cwd=sub).returncode == 0


@pytest.mark.parametrize(
    ("output", "is_cured"),
    [
        ("npm error enoent Could not read package.json: Error: ENOENT: open 'SUB/package.json'", True),
        ("error: could not find `Cargo.toml` in `SUB` or any parent directory", True),
        ("error: failed to find a workspace root", True),
        ("go: go.mod file not found in current directory or any parent directory", True),
        ("go: cannot find main module", True),
        ("touch: cannot touch '../new': Read-only file system", True),
        ("cat: ../nothing: No such file or directory", False),
        ("cat: ../a.key: No such file or directory", False),
        ("cat: ../../.gitconfig: No such file or directory", False),
        ("error: No `pyproject.toml` found in current directory or any parent directory", False),
        ("1 test failed in package.json", False),
    ],
)
def test_only_what_the_project_has_and_would_show_gets_the_hint(sub, output, is_cured):
    session = Session(RunConfig(Policy(filesystem={"hide": ["../*.key"]}), sub))
    assert bool(project_hints.hints(session, output.replace("SUB", str(sub)))) == is_cured


def test_a_host_that_the_project_allows_gets_the_hint(env, sub):
    text = 'network.allow = ["example.com"]'
    trust.trust(put(env.work / "sandbox.toml", text), text.encode())
    session = Session(RunConfig(Policy(), sub))
    for host, count in (("example.com", 1), ("other.example.com", 0)):
        session.blocked = [Blocked(host, 443, "not on the allowlist", f"--allow {host}")]
        assert len(project_hints.hints(session, "")) == count


def test_a_repository_in_home_is_not_suggested(env):
    env.host("git init -q ..")
    assert project_hints.hints(Session(RunConfig(Policy(), env.work)), "fatal: not a git repository") == []

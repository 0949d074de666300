import subprocess

import pytest
from support.env import ok, wait_for

SIGN = "git commit -q --allow-empty -m next; git tag -f -m v1 v1 > /dev/null"
COUNT = "(git cat-file commit HEAD; git cat-file tag v1) | grep -c 'BEGIN SSH SIGNATURE' || true"


@pytest.fixture
def agent(env):
    """The flags that grant an ssh-agent, which holds ~/.ssh/key."""
    env.repo()
    socket = env.root / "agent"
    process = subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL)
    env.cleanup.enter_context(process)
    env.cleanup.callback(process.kill)
    wait_for(socket.exists)
    env.environ["SSH_AUTH_SOCK"] = str(socket)
    env.host("ssh-keygen -qt ed25519 -N '' -f ~/.ssh/key; ssh-add -q ~/.ssh/key")
    return ["--socket", socket]


def sign_with(env, key, scope="--global"):
    settings = ("gpg.format ssh", f"user.signingKey {key}", "commit.gpgSign true", "tag.gpgSign true")
    env.host("; ".join(f"git config {scope} {setting}" for setting in settings))


@pytest.mark.parametrize("scope", ["--global", "--local"])
@pytest.mark.parametrize("key", ['"key::$(cat ~/.ssh/key.pub)"', "'~/.ssh/key.pub'", "~/.ssh/key"])
def test_with_the_agent_git_signs_and_without_it_the_run_says_so(env, agent, key, scope):
    sign_with(env, key, scope)
    signed = env.sh(f"{SIGN}; {COUNT}", agent)
    assert (ok(signed), signed.stderr) == ("2\n", "")
    unsigned = env.sh(f"{SIGN}; {COUNT}")
    assert ok(unsigned) == "0\n"
    assert "unsigned, since your signing key stays outside: 1 commit, tag v1" in unsigned.stderr
    assert '--socket "$SSH_AUTH_SOCK"' in unsigned.stderr


def test_a_private_key_never_enters(env, agent):
    sign_with(env, "~/.ssh/key")
    (env.home / ".ssh/key.pub").unlink()
    result = env.sh(f"{SIGN}; cat /.sandbox/git?*", agent)
    assert "PRIVATE KEY" not in ok(result)
    assert "name a .pub file" in result.stderr


def test_a_commit_that_asks_for_no_signature_gets_no_notice(env, agent):
    sign_with(env, "~/.ssh/key")
    result = env.sh("git commit -q --allow-empty --no-gpg-sign -m next", agent)
    assert (ok(result), result.stderr) == ("", "")


def test_a_key_that_the_agent_lacks_gets_a_hint(env, agent):
    sign_with(env, "~/.ssh/key")
    env.host("ssh-add -qD")
    assert "ssh-add KEY" in env.sh("git commit --allow-empty -m next", agent).stderr

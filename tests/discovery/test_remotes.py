"""The git profile, with real git against real servers."""

import pytest
from support.env import SECRET, ok, put
from support.forges import HttpsForge, SshForge
from support.origins import NAME

PUSH = "git commit -q --allow-empty -m second && git push -q origin main && git pull -q origin main"


def with_origin(env, forge, url=None):
    env.repo()
    env.host(f"git remote add origin '{url or forge.url}'")
    forge.granted = [*forge.flags, "-p", "git"]
    return forge


def https(env, **options):
    forge = with_origin(env, HttpsForge(env, **options))
    forge.store_login()
    return forge


def ssh(env, **options):
    return with_origin(env, SshForge(env, **options))


# HTTPS.


def test_a_push_over_https_uses_a_login_that_the_sandbox_never_sees(backend_env):
    env, forge = backend_env, https(backend_env)
    env.host("git config credential.helper 'cache --timeout 1'")
    show = f"env; git config -l; cat /.sandbox/gitconfig*; echo url={forge.url} | git credential fill"
    result = env.sh(f"{PUSH} && {{ {show}; }}", forge.granted)
    assert "username=dev\npassword=" in ok(result) and result.stderr == ""
    assert forge.log("private.git") == ["second", "first"]
    plan = ok(env.run("true", flags=[*forge.granted, "--dry-run"]))
    assert SECRET not in result.stdout + plan + str(env.events())
    assert "GIT_LOGIN_ORIGIN" in plan


def test_it_works_run_after_run_from_a_worktree_a_subfolder_and_under_review(env):
    forge = https(env)
    env.host("mkdir sub; git worktree add -q ../other")
    ok(env.sh("git push -qu origin main && git fetch && git pull", forge.granted))
    assert env.host("git config branch.main.remote") == "origin\n"
    for flags, cwd in ((["--project"], env.work / "sub"), ([], env.home / "other"), (["--review"], env.work)):
        ok(
            env.sh(
                "git commit -q --allow-empty -m more && git push -qf origin HEAD:main",
                forge.granted + flags,
                cwd=cwd,
            )
        )
        assert forge.log("private.git")[0] == "more"
    assert "--project" in env.run("git", "fetch", flags=forge.granted, cwd=env.work / "sub").stderr


def test_a_resumed_run_pushes_and_applying_its_tracking_keeps_the_remote(env):
    forge = https(env)
    ok(env.sh("git push -qu origin main", [*forge.granted, "--review"]))
    ok(env.sh(PUSH, ["--resume", "last"]))
    ok(env.cli("apply"))
    assert env.run("git", "pull", "-q", flags=forge.granted).stderr == ""


def test_only_the_repositorys_own_paths_are_reached(env):
    forge = https(env)
    other = forge.create("private-other.git")
    script = f"git ls-remote {other} || curl -fs {forge.url}/settings"
    script += f" || curl -fs --path-as-is {forge.url}/info/lfs/../../../other"
    assert env.sh(script, forge.granted).returncode and forge.origin.requests == []
    ok(env.sh("git ls-remote origin", forge.granted))
    why = ok(env.cli("why", f"POST {forge.url}/git-receive-pack", *forge.granted))
    assert "from the git remote origin" in why and "GIT_LOGIN_ORIGIN" in why


def test_a_wider_rule_does_not_widen_the_login(env):
    forge = https(env)
    flags, send = (
        [*forge.granted, "--allow", forge.origin.authority],
        'curl -fs --path-as-is -u "dev:$GIT_LOGIN_ORIGIN"',
    )
    other = forge.create("private-other.git")
    refs = "info/refs?service=git-upload-pack"
    ok(env.sh(f"{send} '{forge.url}/{refs}'", flags))
    result = env.sh(
        f"{send} '{other}/{refs}' || {send} '{forge.url}/info/lfs/../../../private-other.git/{refs}'", flags
    )
    assert result.returncode == 22 and len(forge.origin.requests) == 3
    assert "GIT_LOGIN_ORIGIN" in result.stderr
    assert "GIT_LOGIN_ORIGIN" not in ok(env.cli("why", other, *flags))


def test_lfs_objects_are_pushed_and_fetched(env):
    forge = https(env)
    env.host("git lfs install; git lfs track '*.bin'; echo large > a.bin; git add -A; git commit -qm large")
    script = "git push -q origin main && rm -r a.bin .git/lfs/objects && git checkout -q a.bin && cat a.bin"
    assert ok(env.sh(script, forge.granted)).endswith("large\n")
    assert "PUT" in [request["method"] for request in forge.origin.requests]


def test_a_path_with_a_space_and_an_lfs_server_of_its_own_get_the_login(env):
    forge, lfs = https(env), HttpsForge(env)
    forge.create("my private.git")
    put(env.home / ".netrc", f"machine {NAME} login dev password {SECRET}")
    env.host(
        f"git remote set-url origin {forge.base}/my%20private.git; git config lfs.url {lfs.url}/info/lfs"
    )
    env.host("git lfs install; git lfs track '*.bin'; echo large > a.bin; git add -A; git commit -qm large")
    ok(env.sh(PUSH, forge.granted))
    assert "PUT" in [request["method"] for request in lfs.origin.requests]


def test_a_login_in_a_url_is_held_unless_the_repository_shows_it(env):
    forge = with_origin(env, HttpsForge(env), "forge:private.git")
    with_token = forge.base.replace("://", f"://{SECRET}@")
    env.host(f"git config --global url.{with_token}/.insteadOf forge:")
    result = env.sh(f"{PUSH} && git remote -v && git config -l", forge.granted)
    assert SECRET not in ok(result) and result.stderr == ""
    env.host(f"git remote set-url origin {with_token}/private.git")
    result = env.sh(PUSH, forge.granted)
    assert ok(result) == "" and "can read the login of the git remote origin" in result.stderr
    assert SECRET not in result.stderr + str(env.events())


@pytest.mark.parametrize("tls", [True, False])
def test_a_forge_on_localhost_is_reached(env, tls):
    forge = https(env, name="localhost", tls=tls)
    ok(env.sh(PUSH, ["-p", "git", *forge.flags[2:]]))


def test_each_failure_over_https_names_its_cure(env):
    forge = with_origin(env, HttpsForge(env))
    for flags in (forge.flags, forge.origin.flags):
        assert ": -p git" in env.sh(PUSH, flags).stderr
    assert "-p git" not in env.sh(f"git clone {forge.url} /tmp/other", forge.flags).stderr
    assert "needs a login" in (errors := env.sh(PUSH, forge.granted).stderr) and "-p git" not in errors
    put(env.home / ".netrc", f"machine {NAME} login dev password an-expired-token")
    assert "has refused your stored login" in env.sh(PUSH, forge.granted).stderr
    errors = env.sh(PUSH, ["-p", "git"]).stderr
    assert "allows only" not in errors
    added = env.sh(f"git remote add new {forge.create('new.git')}; git push new main", forge.granted)
    assert "allows only your own remotes" in added.stderr and forge.log("new.git") == []


def test_a_named_sandbox_pushes_while_the_user_works_outside(env):
    forge = https(env)
    env.cleanup.callback(env.cli, "rm", "--force", "dev")
    ok(env.cli("up", "dev", *forge.flags))
    inside = ("exec", "--in", "dev", "--", "sh", "-c")
    assert "sandbox stop dev && sandbox up dev -p git" in env.cli(*inside, PUSH).stderr
    env.host(f"git config branch.main.rebase true; git remote add fork {forge.create('fork.git')}")
    ok(env.cli("stop", "dev"))
    started = env.cli("up", "dev", "-p", "git")
    assert "the git remote fork\n" in started.stderr and "sandbox trust" in started.stderr
    ok(env.cli(*inside, PUSH))
    assert env.cli(*inside, "git push fork main").returncode
    ok(env.cli("trust", ".git/config"))
    ok(env.cli("stop", "dev"))
    ok(env.cli("up", "dev"))
    ok(env.cli(*inside, "git push fork main"))


# SSH.


def test_a_push_over_ssh_uses_the_agent_and_no_private_key_enters(backend_env):
    env, forge = backend_env, ssh(backend_env)
    put(env.home / ".ssh/config", f"IdentityFile {forge.key}\nIdentitiesOnly yes\n")
    known = env.home / ".ssh/known_hosts"
    put(known, f"{known.read_text()}other.test {forge.host_key}\n")
    env.host("git config core.sshCommand 'ssh -i ~/.ssh/forge'")
    result = env.sh(
        f"{PUSH} && {{ cat /.sandbox/ssh* /.sandbox/known_hosts ~/.ssh/* 2>&1; true; }}", forge.granted
    )
    assert forge.host_key in ok(result) and result.stderr == ""
    assert "PRIVATE KEY" not in result.stdout and "other.test" not in result.stdout
    assert forge.log("project.git") == ["second", "first"]
    ok(env.sh(PUSH, [*forge.granted, "--review"]))


def test_an_alias_with_a_hashed_host_and_an_agent_of_its_own_works(env):
    forge = SshForge(env)
    with_origin(env, forge, f"work:{forge.folder}/project.git")
    put(env.home / ".ssh/config", f'Match exec "touch {env.root}/ran"\nPort 1\nHost *\nInclude conf.d/*\n')
    agent = env.environ.pop("SSH_AUTH_SOCK")
    alias = f"\ufeffHost work\r\n hostname={NAME}\r\n Port {forge.port}\r\n User {forge.user}\r\n"
    alias += f" IdentityAgent {agent}\r\n"
    put(env.home / ".ssh/conf.d/work", alias)
    env.host("ssh-keygen -qHf ~/.ssh/known_hosts")
    ok(env.sh(PUSH, forge.granted))
    assert not (env.root / "ran").exists()


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "127.0.0.2"])
def test_ssh_reaches_localhost_and_an_address(env, host):
    ssh(env, name=host, address=host.replace("localhost", "127.0.0.1"))
    ok(env.sh(PUSH, ["-p", "git"]))


def test_each_failure_over_ssh_names_its_cure(env):
    forge = ssh(env)
    known, rule = env.home / ".ssh/known_hosts", ["--allow", f"{NAME}:{forge.port}"]
    for more in ([], ["--allow", NAME], rule, [*rule, "--read", known]):
        script = f"GIT_SSH_COMMAND='ssh -o UserKnownHostsFile={known}' git push origin main"
        assert ": -p git" in env.sh(script, forge.flags + more).stderr

    def hint():
        return env.sh(PUSH, forge.granted).stderr.partition("sandbox: ")[2]

    env.host("ssh-add -qD")
    assert "your ssh-agent has no key" in hint()
    del env.environ["SSH_AUTH_SOCK"]
    assert "no ssh-agent is running" in hint()
    put(known, f"[{NAME}]:{forge.port} {forge.key.with_suffix('.pub').read_text()}")
    assert "has another key" in hint()
    known.unlink()
    assert (
        "is not in your known hosts\n         to check its key, run outside: git ls-remote origin" in hint()
    )
    put(env.home / ".ssh/config", f"ProxyCommand touch {env.root}/ran")
    assert "by ProxyCommand" in hint() and not (env.root / "ran").exists()


def test_a_local_remote_gets_a_hint(env):
    env.repo()
    env.host("git init -q --bare ../bare.git; git remote add origin ../bare.git")
    assert f"--write {env.home}/bare.git" in env.sh(PUSH, ["-p", "git"]).stderr


def test_with_no_repository_or_no_remote_the_command_runs(env):
    for problem in ("the workspace is not a git repository", "the repository has none"):
        result = env.run("echo", "ran", flags=["-p", "git"])
        assert ok(result) == "ran\n" and result.stderr == f"sandbox: no git remote is allowed: {problem}\n"
        env.host("git init -q")

"""What one run leaves behind neither widens a later run nor gets run on the host."""

import os

import pytest
from support.env import SECRET, ok, put, wait_for

from sandbox import Policy, Sandbox
from sandbox.policy.taint import Taint
from sandbox.util.pathnames import link_target

DEEP = "a/b/c/d/e"


def test_a_planted_helper_is_not_run_from_any_folder(backend_env):
    env = backend_env
    env.repo()
    env.host("mkdir -p .venv/bin sub ../other")
    env.environ["PATH"] = f"{env.work}/.venv/bin:{env.environ['PATH']}"
    plant = f"printf '#!/bin/sh\\n: > {env.root}/ran' > .venv/bin/$p; chmod +x .venv/bin/$p"
    ok(env.sh(f"for p in bwrap runsc busctl git docker ldconfig; do {plant}; done"))
    limit = ["--pids", "100"] * (env.backend != "docker")  # For this, bubblewrap may run busctl.
    for folder in (".", "sub", "../other"):
        ok(env.sh("echo x > new", ["-C", folder, "--review", *limit]))
        ok(env.cli("diff", "last", "-C", folder))
    assert not (env.root / "ran").exists()


def test_a_repository_that_the_index_names_is_guarded_at_any_depth(backend_env):
    env = backend_env
    env.repo()
    hook = f"git -C {DEEP} config core.fsmonitor 'touch {env.root}/ran; false'"
    result = env.sh(f"git init -q {DEEP}; git -C {DEEP} commit -q --allow-empty -m x; git add {DEEP}; {hook}")
    assert f"{DEEP}/.git/config" in result.stderr
    config = (env.work / DEEP / ".git/config").read_text()
    env.attempt(f"{hook}; git -C {DEEP} commit -q --allow-empty -m y")
    assert (env.work / DEEP / ".git/config").read_text() == config
    assert env.host(f"git status -s >/dev/null; git -C {DEEP} log --format=%s").split() == ["y", "x"]
    assert not (env.root / "ran").exists()


@pytest.mark.parametrize("forged", ["folder", "worktree"])
def test_a_git_pointer_that_a_run_made_grants_nothing_until_it_is_trusted(backend_env, forged):
    env = backend_env
    env.repo()
    scripts = {
        "folder": "mkdir sub objects; : > HEAD; git config -f config core.worktree sub; echo gitdir: .. > sub/.git",
        "worktree": "git worktree add -q sub",
    }
    ok(env.sh(scripts[forged]))
    result = env.sh("cat ../.git/HEAD", ["-C", "sub"])
    assert result.stdout == "" and f"sandbox trust {env.work}/sub/.git" in result.stderr
    ok(env.cli("trust", "sub/.git"))
    assert "main" in env.attempt("cat ../.git/HEAD", ["-C", "sub"])


def test_a_worktree_that_the_user_makes_between_runs_works(backend_env):
    env = backend_env
    env.repo()
    ok(env.run("true"))
    env.host("git worktree add -q side")
    for _ in range(2):
        ok(env.run("true"))
        result = env.sh("git commit -q --allow-empty -m second", ["-C", "side"])
        assert (result.returncode, result.stderr) == (0, "")


def test_an_index_entry_does_not_show_a_dotenv_file_that_the_user_makes_later(backend_env):
    env = backend_env
    env.repo()
    ok(env.sh(": > .env; git add -f .env; git update-index --skip-worktree .env; rm .env"))
    put(env.work / ".env", SECRET)
    result = env.run("cat", ".env")
    assert result.stdout == "" and f"--read {env.work}/.env" in result.stderr
    assert SECRET in env.attempt("cat .env", ["--read", ".env"])


def test_a_hard_link_does_not_show_a_file_that_the_user_fills_in_later(backend_env):
    env = backend_env
    ok(
        env.sh(
            f"mkdir -p {DEEP}; touch .env key.pem sandbox.toml; ln .env {DEEP}/a; ln key.pem b; ln sandbox.toml c"
        )
    )
    for name in (".env", "key.pem", "open"):
        put(env.work / name, "open" if name == "open" else SECRET)
    put(env.work / "sandbox.toml", 'filesystem.hide = ["*.pem"]')
    output = env.attempt(f"cat {DEEP}/a b open; true > c")
    assert SECRET not in output and "open" in output and (env.work / "sandbox.toml").read_text()


@pytest.mark.parametrize(
    ("target", "flags"),
    [
        (".git/hooks", "--write link"),
        (".vscode/inner", "--write link"),
        (".env", "--read link"),
        ("src", "--read-only --write link"),
        ("src", "-C docs --read ../link"),
        ("~/.ssh", "-C link"),
        (".git/hooks", "-C link"),
    ],
)
@pytest.mark.slow_on("docker")
def test_a_name_that_a_run_made_a_symlink_lifts_nothing(backend_env, target, flags):
    env = backend_env
    env.repo()
    env.host("mkdir -p src docs .vscode/inner; touch .env")
    ok(env.sh(f"ln -s {target} link"))
    result = env.run("true", flags=flags.split())
    assert result.returncode == 125 and "a symlink that a sandbox could have made" in result.stderr
    ok(env.cli("trust", "link"))
    ok(env.run("true", flags=flags.split()))


def test_the_users_own_symlinks_keep_working(backend_env):
    env = backend_env
    env.host(f"mkdir out; echo {SECRET} > values; ln -s values .env")
    ok(env.sh("ln -s out made"))
    env.host("ln -s out mine")
    assert SECRET in env.attempt("cat .env; touch made/a", ["--read", ".env", "--write", "made"])
    ok(env.sh("test -e a", ["-C", "mine"]))
    ok(env.sh("ln -s values .env.planted"))
    assert env.run("true", flags=["--read", ".env.planted"]).returncode == 125


def test_the_users_config_is_read_only_wherever_its_symlink_leads(backend_env):
    env = backend_env
    target = put(env.work / "conf/mine.toml", "# mine\n")
    env.host(f"mkdir -p ~/.config/sandbox; ln -s {target} ~/.config/sandbox/config.toml")
    env.attempt("echo x >> conf/mine.toml; rm conf/mine.toml; mv conf old; touch conf/free", ["--no-config"])
    assert target.read_text() == "# mine\n" and (env.work / "conf/free").exists()
    put(target, 'filesystem.read = ["~/.ssh"]')
    assert SECRET in env.attempt("cat ~/.ssh/id_ed25519")


LINKS = ("deep/.env", "sandbox.toml", "vault")
READ_HIDDEN = "cat values key real/file"


@pytest.fixture
def linked_guards(backend_env):
    for name in ("values", "key", "real/file"):
        put(backend_env.work / name, SECRET)
    put(backend_env.home / "shared.toml", 'filesystem.hide = ["key", "vault"]')
    backend_env.host(
        "mkdir deep; ln -s ../values deep/.env; ln -s ~/shared.toml sandbox.toml; ln -s real vault"
    )
    return backend_env


def test_a_run_cannot_end_hiding_by_removing_a_symlink(linked_guards):
    env = linked_guards
    for script in (
        f"rm {' '.join(LINKS)}",
        "mv deep other; mv vault x; mv x vault; ln -sfn /dev/null sandbox.toml",
    ):
        result = env.sh(f"{READ_HIDDEN}; {script}")
        assert SECRET not in result.stdout and "they were put back" in result.stderr
    assert SECRET not in env.attempt(READ_HIDDEN)
    env.host(f"rm {' '.join(LINKS)}")
    assert env.attempt(READ_HIDDEN) == SECRET * 3


@pytest.mark.parametrize("link", LINKS)
def test_nor_for_a_run_at_the_same_time_nor_by_being_killed(linked_guards, link):
    env = linked_guards
    process = env.start(f"rm {link}; echo up; sleep 60")
    result = env.sh(READ_HIDDEN)
    assert result.returncode == 125 and f"{link} decides what is guarded" in result.stderr
    process.kill()
    wait_for(lambda: os.path.islink(env.work / link))
    wait_for(lambda: not Taint().is_being_written(str(env.work)))
    assert SECRET not in env.attempt(READ_HIDDEN)


def test_nor_through_apply(linked_guards):
    env = linked_guards
    ok(env.sh(f"rm {' '.join(LINKS)}; touch new", ["--review"]))
    ok(env.cli("apply", "last"))
    assert (env.work / "new").exists() and SECRET not in env.attempt(READ_HIDDEN)


def test_an_untrusted_config_cannot_name_a_variable_of_the_host(backend_env):
    put(backend_env.work / "sandbox.toml", "[secrets]\nSERVICE_TOKEN = []")
    result = backend_env.sh("echo ${#SERVICE_TOKEN}")
    assert result.returncode == 125 and "secrets.SERVICE_TOKEN" in result.stderr


def test_the_record_lists_every_grant(backend_env):
    env = backend_env
    env.repo()
    env.host(
        "git worktree add -q ../side; mkdir ../data; install -D /bin/true ../tools/bin/tool; touch ../tools/x"
    )
    env.environ["PATH"] += f":{env.home}/tools/bin"
    ok(env.run("true", flags=["-C", "~/side", "--read", "~/data"]))
    grants = env.events()[0]["grants"]
    assert (
        grants["write"] == [f"{env.work}/.git", f"{env.home}/side"] and f"{env.home}/data" in grants["read"]
    )
    has_host_programs = env.backend != "docker"
    assert [path in grants["read"] for path in ("/usr", f"{env.home}/tools/bin")] == [has_host_programs] * 2


def test_a_symlink_that_a_run_made_is_not_put_back_as_the_users(backend_env):
    ok(backend_env.sh("ln -s ~/.ssh .vscode"))
    ok(backend_env.sh("rm .vscode"))
    assert not os.path.lexists(backend_env.work / ".vscode")


def test_a_symlink_that_cannot_be_put_back_stops_later_runs(linked_guards, monkeypatch):
    env = linked_guards
    with monkeypatch.context() as patch, Sandbox(Policy(**env.settings)) as box:
        box.run(["rm", "deep/.env"])
        patch.setattr(os, "symlink", lambda *_: os.rmdir("/"))  # As on a full disk.
    result = env.sh(READ_HIDDEN)
    assert result.returncode == 125 and "put it back as a symlink to ../values" in result.stderr
    env.host("ln -s ../values deep/.env")
    assert SECRET not in env.attempt(READ_HIDDEN)


@pytest.mark.parametrize(
    ("change", "target"), [("ln -sfn ../key deep/.env", "../key"), ("rm deep/.env", None)]
)
def test_the_users_own_change_to_a_symlink_stays_once_it_is_accepted(linked_guards, change, target):
    env = linked_guards
    process = env.start("echo up; read go")
    env.host(change)
    ok(env.cli(*env.run("true").stderr.rpartition("yours: sandbox ")[2].split()))
    ok(env.run("true"))
    process.communicate("\n")
    assert link_target(f"{env.work}/deep/.env") == target


@pytest.mark.parametrize("by", ["quarantine", "user"])
def test_removing_a_second_name_does_not_make_a_planted_file_the_users(backend_env, by):
    env = backend_env
    folder = {"quarantine": "x/.git/hooks", "user": "x"}[by]
    plant = "echo 'filesystem.read = [\"~/.ssh\"]' > ci.toml; ln -s ~/.ssh docs; touch -hd 2001-01-01 ci.toml docs"
    ok(env.sh(f"{plant}; git init -q x; ln -P ci.toml docs {folder}"))
    env.host("rm -rf x")
    assert [
        env.run("true", flags=flags).returncode for flags in (["--config", "ci.toml"], ["-C", "docs"])
    ] == [125] * 2


FSMONITOR = 'git -C $D config core.fsmonitor "touch $1"'
NESTED = "git init -q $D; git -C $D commit -q --allow-empty -m x"
SPARSE_INDEX = """import hashlib, struct, sys
entry = struct.pack('!24xI12x', 0o40000) + bytes.fromhex(sys.argv[1]) + struct.pack('!HH', 0x4002, 0x4000) + b'a/'
data = b'DIRC' + struct.pack('!II', 3, 1) + entry + bytes(6) + b'sdir' + bytes(4)
open('.git/index', 'wb').write(data + hashlib.sha1(data).digest())"""
DISGUISES = {
    "an_error_in_the_scan": f"""printf '[core]\\nworktree = a\\0b' > .git/config.worktree
        D=s; {NESTED}; git add s; {FSMONITOR}""",
    "a_taken_name": f"D=s; {NESTED}; git add s; {FSMONITOR}; mkdir s/.git/config.quarantined-$SANDBOX_RUN.sample",
    "line_ends_in_a_pointer": f"""D=s; {NESTED}; git add s; {FSMONITOR}; mkdir node_modules
        G=$(printf 'node_modules/a\\r\\nb'); mv s/.git "$G"; echo "gitdir: ../$G" > s/.git""",
    "a_sparse_index": f"""git init -q s; cd s; D={DEEP}; {NESTED}; git add $D; git commit -qm x; git -C .. add s
        for key in core.sparseCheckout core.sparseCheckoutCone index.sparse; do git config $key true; done
        printf '/*\\n!/*/\\n' > .git/info/sparse-checkout; python3 -c "$2" $(git rev-parse HEAD:a); {FSMONITOR}""",
}


@pytest.mark.parametrize("case", DISGUISES)
def test_no_disguise_keeps_a_repository_from_the_quarantine(backend_env, case):
    env = backend_env
    env.repo()
    result = env.run("sh", "-c", DISGUISES[case], "sh", env.root / "ran", SPARSE_INDEX)
    env.host("git status -s")
    assert result.returncode == 0 and "quarantined" in result.stderr and not (env.root / "ran").exists()


def test_a_run_in_a_subfolder_cannot_write_a_git_folder_that_is_named_from_outside(backend_env):
    env = backend_env
    env.repo()
    env.host(f"D=s; {NESTED}; git add s 2>/dev/null; mkdir -p web/node_modules; mv s/.git web/node_modules/g")
    put(env.work / "s/.git", "gitdir: ../web/node_modules/g")
    script = "for name in config other; do echo '#' >> node_modules/g/$name && echo wrote $name; done"
    output = env.attempt(script, ["-C", "web"])
    assert "wrote other" in output and "wrote config" not in output


def test_the_cure_for_a_planted_symlink_works_from_behind_it(env):
    ok(env.sh("mkdir real; ln -s real link"))
    inside = {"cwd": env.work / "link", "env": env.environ | {"PWD": f"{env.work}/link"}}
    ok(env.cli(*env.run("true", **inside).stderr.rpartition("yours: sandbox ")[2].split(), **inside))
    ok(env.run("true", **inside))

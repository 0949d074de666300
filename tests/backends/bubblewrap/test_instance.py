"""What is particular to Linux's native backend."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.env import SECRET, ok, put
from support.toolchains import with_tool

from sandbox.backends import seccomp
from sandbox.backends.bubblewrap.diagnosis import diagnose
from sandbox.util.errors import UnavailableError

ROOT = Path(__file__).parents[2]
REAL_WORK = {
    "gcc": "echo 'int main() { return 0; }' > a.c && gcc a.c && ./a.out",
    "cargo": "cargo new -q --vcs none a && cd a && cargo run -q --offline",
    "zsh": "zsh -c 'cat <<END\nhere\nEND'",
    "npm": "npm init -y && npm pkg set scripts.x='node -e 1' && npm run x",
    "chromium": "chromium --headless --no-sandbox --dump-dom 'data:text/html,<p>shown' | grep shown",
    "tar": "echo a > a && tar --owner=7 -cf a.tar a && tar -xf a.tar && whoami && getent hosts localhost",
}


@pytest.mark.parametrize("tool", REAL_WORK)
def test_real_work_runs_unchanged(env, tool):
    with_tool(env, tool)
    result = env.sh(REAL_WORK[tool])
    assert result.returncode == 0, result.stderr


def test_a_toolchain_under_home_is_readable_and_opens_nothing_else(env):
    put(env.home / "tool/bin/tool", '#!/bin/sh\ncat "${0%/*}/../share/data"', 0o755)
    put(env.home / "tool/share/data", "its data")
    for name in ("tool/credentials", "secret", ".cargo/credentials.toml", ".cargo/bin/x", "bin/x"):
        put(env.home / name, SECRET if "bin" not in name else "")
    env.environ["PATH"] += f":{env.home}/tool/bin:{env.home}/bin:{env.home}/.cargo/bin:{env.home}"
    output = env.attempt(
        "tool; cat ~/tool/credentials ~/secret ~/.cargo/credentials.toml; touch ~/tool/bin/x"
    )
    assert "its data" in output and SECRET not in output and "Read-only" in output


def test_etc_and_the_kernel_give_nothing_away(env):
    output = env.attempt("cat /etc/shadow; ls /etc/ssh /etc/ssl/private /run/*; cat /etc/os-release")
    assert output.count("No such file") == 4 and "NAME=" in output
    assert "open" not in env.attempt(
        "test -w /proc/sys/kernel/core_pattern && echo open; touch -c /dev/null -d @5 && echo open"
    )


def test_nothing_of_the_workspace_is_run_or_imported_on_the_host(env):
    ran = env.root / "ran"
    for name in ("bwrap", "git", "sh", "python3", "ldconfig"):
        put(env.work / "bin" / name, f"#!/bin/sh\n: > {ran}", 0o755)
    for name in ("sandbox", "proxy", "typer", "sitecustomize", "socket"):
        put(env.work / f"{name}.py", f"open({str(ran)!r}, 'w')")
    env.environ |= {"PATH": f"{env.work}/bin:bin:.:{env.environ['PATH']}", "PYTHONPATH": f"{env.work}:."}
    assert "blocked" in env.run("/usr/bin/curl", "-s", "http://a.test").stderr
    assert not ran.exists()


def test_our_installation_is_read_only_inside_a_writable_grant(env):
    folders = (ROOT / "sandbox", ROOT / "scripts", sys.prefix)
    script = "".join(f"test -w {folder} && echo {folder}; " for folder in (*folders, ROOT / "tests"))
    assert env.attempt(script, ["--write", ROOT]).split() == [str(ROOT / "tests")] * os.access(ROOT, os.W_OK)


def test_a_dry_run_prints_the_plan_and_does_nothing(env):
    plan = ok(env.run("touch", "ran", flags=["--dry-run", "-e", "SERVICE_TOKEN"]))
    assert f"--bind {env.work}" in plan and SECRET not in plan
    assert not list(env.work.iterdir()) and not list(env.state.glob("runs/*"))


@pytest.fixture
def old(env):
    shutil.copy(ROOT / ".tools/old/bin/bwrap", put(env.home / ".local/bin/bwrap", "", 0o755))
    return env


def test_an_old_bubblewrap_confines_and_reviews(old):
    old.repo()
    put(old.work / ".env", SECRET)
    assert ".local/bin/bwrap" in ok(old.run("true", flags=["--dry-run"]))
    assert SECRET not in old.attempt(
        "cat .env ~/.ssh/*; echo x > .git/hooks/x; echo new > a.txt", ["--review"]
    )
    assert (old.work / "a.txt").read_text() == "one\n" and "+new" in ok(old.cli("diff", "last"))


def test_a_symlink_in_a_kept_home_makes_nothing_on_the_host(old):
    put(old.home / "tools/bin/tool", "", 0o755)
    (target := old.root / "target").mkdir()
    ok(old.sh(f"ln -s /oldroot{target} ~/tools", ["--keep-home"]))
    old.environ["PATH"] += f":{old.home}/tools/bin"
    ok(old.sh("test -e ~/tools/bin/tool", ["--keep-home"]))
    assert not list(target.iterdir())


def test_where_namespaces_are_barred_nothing_runs_and_the_cause_is_named(env):
    barred = ["bwrap", "--dev-bind", "/", "/", "--unshare-user", "--disable-userns"]
    command = [
        *barred,
        Path(sys.executable).with_name("sandbox"),
        "exec",
        "--backend=bubblewrap",
        "touch",
        "ran",
    ]
    result = subprocess.run(command, env=env.environ, capture_output=True, text=True)
    assert result.returncode == 125 and "namespaces" in result.stderr and not (env.work / "ran").exists()


@pytest.mark.parametrize(
    ("said", "setting", "hint"),
    [
        (
            "setting up uid map: Permission denied",
            "kernel/apparmor_restrict_unprivileged_userns",
            "apparmor_parser",
        ),
        ("Can't mount proc on /newroot/proc: Operation not permitted", "other", "systempaths=unconfined"),
        ("Unknown option --perms", "other", "0.5 or later"),
    ],
)
def test_each_known_failure_has_its_hint(tmp_path, said, setting, hint):
    put(tmp_path / setting, "1\n")
    error = diagnose(f"bwrap: {said}", "/usr/bin/bwrap", tmp_path)
    assert isinstance(error, UnavailableError) and hint in str(error)


def test_the_filter_compiles_for_both_architectures():
    for name, audit_number in (("x86_64", 0xC000003E), ("aarch64", 0xC00000B7)):
        assert audit_number.to_bytes(4, sys.byteorder) in seccomp.program(name)[:16]


def test_a_failed_command_is_told_the_flag_for_the_path_that_it_names(env):
    assert f"--read {env.home}/.ssh/id_ed25519" in env.sh("cat ~/.ssh/id_ed25519").stderr
    assert f"--write {env.work}" in env.sh("touch ./a", ["--read-only"]).stderr
    assert "to allow it" not in env.sh("cat ./missing").stderr

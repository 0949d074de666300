"""Launching under Seatbelt, with a fake sandbox-exec that confines nothing."""

import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from support import seatbelt as fake
from support.env import alive, put, wait_for
from support.named import Named, patch_owners
from support.origins import Origin

from sandbox import Policy, Sandbox, SandboxError
from sandbox.backends.seatbelt import backend, process_tree, selfcheck
from sandbox.backends.seatbelt.profile import Marks, compile_profile
from sandbox.filesystem.plan import build_mount_plan


@pytest.fixture
def unconfined_env(env, monkeypatch):
    fake.install(env, monkeypatch)
    return env


@pytest.fixture
def start(unconfined_env, monkeypatch):
    monkeypatch.setattr(selfcheck, "require", lambda _: None)
    return lambda **tables: unconfined_env.cleanup.enter_context(
        Sandbox(Policy(backend="seatbelt", **tables))
    )


def test_nothing_runs_where_the_guards_do_not_hold(unconfined_env):
    put(unconfined_env.state / "seatbelt-checked", "a pass on another version of macOS")
    with pytest.raises(SandboxError, match=r"self-test of its guards failed: .*cannot be read.*hooks"):
        Sandbox(Policy(backend="seatbelt"))
    assert "another version" in (unconfined_env.state / "seatbelt-checked").read_text()


def test_a_command_has_a_private_home_and_its_variables_only_once_confined(env, start):
    box = start(env={"set": {"DYLD_INSERT_LIBRARIES": "a 'b' $c"}})
    script = 'printf "%s\\n" "$HOME" "$PWD" "$DYLD_INSERT_LIBRARIES" "$SERVICE_TOKEN"; cat'
    home, folder, variable, token, fed = box.run(["sh", "-c", script], input="fed", text=True).stdout.split(
        "\n"
    )
    assert (folder, variable, token, fed) == (str(env.work), "a 'b' $c", "", "fed")
    assert "DYLD" not in (env.root / "sandbox-exec.env").read_text()
    private = box.run(["sh", "-c", 'dirname "$TMPDIR"'], text=True).stdout.strip()
    assert {os.stat(path).st_mode & 0o777 for path in (os.path.dirname(home), private)} == {0o700}
    assert box.run(["missing"]).exit_code == 127 and os.path.isdir(home)
    box.close()
    assert not os.path.exists(home)


def test_the_name_of_a_variable_is_never_run_as_shell_code(env, start):
    result = start().run(["printenv", "PLAIN"], env={f"a; touch {env.work}/ran; b": "", "PLAIN": "kept"})
    assert result.stdout == b"kept\n" and not (env.work / "ran").exists()


def test_a_symlink_in_a_kept_home_does_not_redirect_the_links_to_grants(env, start):
    put(env.home / "a/granted/file", "granted")
    (target := env.root / "target").mkdir()
    settings = {"keep_home": True, "read": ["~/a/granted"]}
    with start(filesystem=settings) as box:
        script = f"cat ~/a/granted/file && rm ~/a/granted && rmdir ~/a && ln -s {target} ~/a"
        result = box.run(["sh", "-c", script])
        assert (result.exit_code, result.stdout) == (0, b"granted")
    start(filesystem=settings)
    assert not list(target.iterdir())


def test_the_shared_port_serves_only_this_run(env, start):
    origin = Origin(env)
    box = start(network=origin.network)
    assert box.run(["curl", "-sS", origin.url]).stdout == b"hello"
    for scheme in ("http", "socks5h"):
        for login in ("", "sandbox:wrong@"):
            assert box.run(
                ["sh", "-c", f'curl -sx "{scheme}://{login}${{http_proxy#*@}}" {origin.url}']
            ).exit_code
    assert box.run(["sh", "-c", f'curl -sx "socks5h://${{http_proxy#*//}}" {origin.url}']).stdout == b"hello"
    assert len(origin.requests) == 2


def test_a_kill_ends_one_tree_and_closing_ends_all(env, start):
    box, (first, second) = start(), (f"300.{uuid.uuid4().int % 10**9}" for _ in range(2))
    box.run(["sh", "-c", f"env -i sleep {first} > /dev/null 2>&1 &"])
    # One is found only by its mark, one only by its session, and one only by descent.
    script = f"(env -i setsid sleep {second} &); (sleep {second} 9<&- &); setsid sleep {second} 9<&- & wait"
    process = box.spawn(["sh", "-c", script])
    wait_for(lambda: [found.name() for found in alive(second)] == ["sleep"] * 3)
    for found in (*alive(first), *alive(second)):
        env.cleanup.callback(lambda found=found: found.is_running() and found.kill())
    process.kill()
    wait_for(lambda: not alive(second), 10)
    assert box.run(["sleep", "300"], timeout=0.05).timed_out
    assert alive(first)
    box.close()
    wait_for(lambda: not alive(first), 10)


def test_a_mark_is_found_on_no_process_of_another_sandbox_or_of_the_host(unconfined_env):
    """No sandbox is opened: closing one without this check would kill every process on the machine."""
    marks, plan = Marks.of("abc", "1"), build_mount_plan(Policy().filesystem, unconfined_env.work, {})
    argv = [*compile_profile(plan, "/p", "/h", 1, ()).command(backend.PROGRAM, marks), "cat"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE) as cat:
        wait_for(lambda: all(process_tree.has_mark(cat.pid, mark) for mark in marks))
        assert not any(process_tree.has_mark(cat.pid, mark) for mark in Marks.of("abd", "1"))
        assert not process_tree.has_mark(os.getpid(), marks.run)


def test_pip_and_go_are_turned_to_the_runs_ca_and_the_users_settings_stay(env, start):
    put(env.work / "own/sitecustomize.py", "print('own')")
    put(env.work / "own/pip/_vendor/truststore.py", "")
    put(env.work / "own/pip/__main__.py", "from pip._vendor import truststore")
    put(env.work / "own/pip/__init__.py", "")
    put(env.work / "other.py", "from pip._vendor import truststore")
    box = start(network={"allow": ["a.test"]}, env={"set": {"GODEBUG": "a=1"}})
    own = {"PYTHONPATH": f"{env.work}/own"}
    pip, other = (box.run([sys.executable, "-m", name], env=own, text=True) for name in ("pip", "other"))
    assert "pip._vendor.truststore halted" in pip.stderr and pip.stdout == "own\n"
    assert (other.stdout, other.stderr) == ("own\n", "")
    assert box.run([sys.executable, "-c", "pass"]).stderr == b""
    assert box.run(["printenv", "GODEBUG"]).stdout == b"x509sslcertoverrideplatform=1,a=1\n"


def test_under_review_commands_and_files_use_the_copy(env, start):
    box = start(filesystem={"review": True})
    box.write_file("a.txt", "held")
    assert box.run(["cat", "a.txt"]).stdout == b"held"
    box.close()
    assert not (env.work / "a.txt").exists()
    box.changes.apply()
    assert (env.work / "a.txt").read_text() == "held"


@pytest.mark.parametrize(("name", "value"), [("memory", "1G"), ("pids", 50), ("cpus", 1)])
def test_a_limit_that_it_cannot_enforce_is_refused_by_name(start, name, value):
    with pytest.raises(SandboxError, match=f"cannot enforce --{name}"):
        start(limits={name: value})


def test_an_upload_limit_that_a_published_port_would_pass_is_refused(start):
    with pytest.raises(SandboxError, match="cannot count a published port"):
        start(limits={"upload": "1M"}, network={"publish": [8000]})


def test_a_named_sandbox_is_joined_updated_and_forked(unconfined_env, monkeypatch):
    env, origin = unconfined_env, Origin(unconfined_env, tls=False)
    patches = f"backend.PROGRAM = {backend.PROGRAM!r}; selfcheck.require = id"
    tests = str(Path(fake.__file__).parents[1])
    patches += (
        f"; sys.path.append({tests!r}); from support import seatbelt as s; s.seatbelt.libc = s.LibSystem()"
    )
    patch_owners(monkeypatch, f"from sandbox.backends.seatbelt import backend, selfcheck; {patches}")
    box, _ = Named(env), Named(env, "copy")
    policy = Policy(backend="seatbelt", filesystem={"review": True}, network=origin.network | {"allow": []})
    with Sandbox(policy, name="dev") as first:
        assert "sandbox update dev" in box.sh(f"curl -f {origin.url}").stderr
        first.update(allow=[origin.authority])
        assert box.sh(f"curl -s {origin.url} | tee page ~/.note").stdout == "hello"
        with pytest.raises(SandboxError, match="cannot change the published ports"):
            first.update(publish=[8000])
        with first.fork("copy") as copy:
            copy.download("page", env.root / "page"), copy.download("~/.note", env.root / "note")
    assert env.host("cat ../../page ../../note") == "hellohello" and not (env.work / "page").exists()


def test_a_port_cannot_be_published_under_another_number(start):
    with pytest.raises(SandboxError, match="under another number"):
        start(network={"publish": ["9000:8000"]})

"""What a sandbox sees of the host's files and environment, on every backend."""

import fcntl
import os
import socket

import pytest
from support.env import SECRET, ok, put


def test_the_workspace_keeps_its_path_and_its_files_belong_to_the_user(backend_env):
    backend_env.work = backend_env.home / "dossier à: 'côté',\"x\""
    backend_env.work.mkdir()
    assert ok(backend_env.sh("pwd; echo made > out.txt")) == f"{backend_env.work}\n"
    assert (backend_env.work / "out.txt").stat().st_uid == os.getuid()


def test_home_is_out_of_reach_unless_granted(backend_env):
    script = f"cat {backend_env.home}/.ssh/id_ed25519"
    assert SECRET not in backend_env.attempt(script)
    assert SECRET in backend_env.attempt(script, ["--read", "~/.ssh"])


def test_nothing_outside_is_written_unless_granted(backend_env):
    outside = put(backend_env.root / "outside/file", "before")
    (backend_env.work / "link").symlink_to(outside.parent)
    script = f"printf after > {outside}; printf after > link/file"
    backend_env.attempt(script)
    backend_env.attempt(script, ["--read", outside.parent])
    assert outside.read_text() == "before"
    backend_env.attempt(script, ["--write", outside.parent])
    assert outside.read_text() == "after"


def test_a_read_only_workspace_is_read_and_not_written(backend_env):
    put(backend_env.work / "a.txt", "before")
    assert "before" in backend_env.attempt("cat a.txt; echo x > a.txt; touch b.txt", ["--read-only"])
    assert [(path.name, path.read_text()) for path in backend_env.work.iterdir()] == [("a.txt", "before")]


def test_home_and_temporary_files_are_fresh_unless_home_is_kept(backend_env):
    script = 'cat ~/.cache/entry; mkdir -p ~/.cache; echo cached > ~/.cache/entry; echo x > "$(mktemp)" && echo fine'
    assert "fine" in backend_env.attempt(script)
    assert "cached" not in backend_env.attempt(script, ["--keep-home"])
    assert "cached" in backend_env.attempt(script, ["--keep-home"])
    assert "cached" not in backend_env.attempt(script)
    assert not (backend_env.home / ".cache").exists()


def test_hidden_files_and_folders_cannot_be_read_or_moved_into_view(backend_env):
    put(backend_env.work / "a/b/c/d/e/deep.pem", SECRET)
    put(backend_env.work / "vault/key", SECRET)
    put(backend_env.work / "open.txt", "plain")
    script = (
        "mv a z; mv vault v; chmod -R 777 .; ln a/b/c/d/e/deep.pem l; cat */b/c/d/e/deep.pem */key l open.txt"
    )
    output = backend_env.attempt(script, ["--hide", "*.pem", "--hide", "vault"])
    assert "plain" in output and SECRET not in output
    assert (backend_env.work / "vault/key").read_text() == SECRET


def test_hiding_the_parent_leaves_the_workspace(backend_env):
    put(backend_env.root / "tree/neighbour/key", SECRET)
    backend_env.work = put(backend_env.root / "tree/project/a.txt", "mine").parent
    output = backend_env.attempt("cat a.txt ../neighbour/key", ["--read", "..", "--hide", ".."])
    assert "mine" in output and SECRET not in output


def test_our_own_folders_are_hidden_under_any_grant(backend_env):
    put(backend_env.state / "marker", SECRET)
    put(backend_env.home / "note", "granted")
    script = f"cd {backend_env.home}; cat note .local/state/sandbox/marker"
    script += "; mv .local l; mv .config c; cat l/state/*/marker"
    script += "; mkdir -p .config/sandbox; echo x > .config/sandbox/config.toml"
    output = backend_env.attempt(script, ["--write", backend_env.home])
    assert "granted" in output and SECRET not in output
    assert not (backend_env.home / ".config/sandbox/config.toml").exists()


def test_only_chosen_variables_enter(backend_env):
    backend_env.environ |= {"MODE": "kept", "OTHER_TOKEN": SECRET}
    output = backend_env.attempt(
        "env; cat /proc/*/environ /proc/*/cmdline", ["-e", "MODE", "-e", "SET=a=b c"]
    )
    assert "MODE=kept" in output and "SET=a=b c" in output and "LANG=C.UTF-8" in output
    assert SECRET not in output


@pytest.mark.parametrize("folder", ["home/project/a/b/c/d/e", "granted"])
def test_a_host_socket_is_refused_even_in_a_granted_folder(backend_env, folder):
    path = put(backend_env.root / folder / "x", "").with_name("s")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        connect = f"import socket; socket.socket(socket.AF_UNIX).connect({str(path)!r})"
        assert "Error" in backend_env.python(connect, ["--write", path.parent]).stderr
        ok(backend_env.python(connect, ["--socket", path]))


def test_a_file_given_as_a_stream_cannot_be_reopened(backend_env):
    given, log = put(backend_env.root / "input", "given\n"), put(backend_env.root / "log", SECRET + "\n")
    script = "cat; echo changed > /dev/fd/0; chmod 777 /dev/fd/0; timeout 0.3 head -1 /dev/fd/1 >&2"
    with given.open() as stdin, log.open("a") as stdout:
        result = backend_env.sh(script, stdin=stdin, stdout=stdout)
    assert SECRET not in result.stderr and "given" in log.read_text()
    assert (given.read_text(), given.stat().st_mode & 0o777) == ("given\n", 0o644)


def test_inherited_descriptors_are_closed(backend_env):
    with (backend_env.home / ".ssh/id_ed25519").open() as key:
        number = fcntl.fcntl(key, fcntl.F_DUPFD, 150)  # A low one would be overwritten anyway.
        backend_env.cleanup.callback(os.close, number)
        result = backend_env.python(f"import os; print(os.read({number}, 99))", pass_fds=[number])
    assert "Bad file" in result.stderr


@pytest.mark.parametrize("workspace", ["~", "~/..", "/"])
def test_a_workspace_that_holds_home_is_refused(backend_env, workspace):
    result = backend_env.run("true", flags=["-C", workspace])
    assert result.returncode == 125 and "whole home folder" in result.stderr

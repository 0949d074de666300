"""What a sandbox sees of the host's files and environment, on every backend."""

import fcntl
import os
import socket

import pytest
from support.world import SECRET, ok, put


def test_the_workspace_keeps_its_path_and_its_files_belong_to_the_user(each):
    each.work = each.home / "dossier à: 'côté',\"x\""
    each.work.mkdir()
    assert ok(each.sh("pwd; echo made > out.txt")) == f"{each.work}\n"
    assert (each.work / "out.txt").stat().st_uid == os.getuid()


def test_home_is_out_of_reach_unless_granted(each):
    script = f"cat {each.home}/.ssh/id_ed25519"
    assert SECRET not in each.attempt(script)
    assert SECRET in each.attempt(script, ["--read", "~/.ssh"])


def test_nothing_outside_is_written_unless_granted(each):
    outside = put(each.root / "outside/file", "before")
    (each.work / "link").symlink_to(outside.parent)
    script = f"printf after > {outside}; printf after > link/file"
    each.attempt(script)
    each.attempt(script, ["--read", outside.parent])
    assert outside.read_text() == "before"
    each.attempt(script, ["--write", outside.parent])
    assert outside.read_text() == "after"


def test_a_read_only_workspace_is_read_and_not_written(each):
    put(each.work / "a.txt", "before")
    assert "before" in each.attempt("cat a.txt; echo x > a.txt; touch b.txt", ["--read-only"])
    assert [(path.name, path.read_text()) for path in each.work.iterdir()] == [("a.txt", "before")]


def test_home_and_temporary_files_are_fresh_unless_home_is_kept(each):
    script = 'cat ~/.cache/entry; mkdir -p ~/.cache; echo cached > ~/.cache/entry; echo x > "$(mktemp)" && echo fine'
    assert "fine" in each.attempt(script)
    assert "cached" not in each.attempt(script, ["--keep-home"])
    assert "cached" in each.attempt(script, ["--keep-home"])
    assert "cached" not in each.attempt(script)
    assert not (each.home / ".cache").exists()


def test_hidden_files_and_folders_cannot_be_read_or_moved_into_view(each):
    put(each.work / "a/b/c/d/e/deep.pem", SECRET)
    put(each.work / "vault/key", SECRET)
    put(each.work / "open.txt", "plain")
    script = (
        "mv a z; mv vault v; chmod -R 777 .; ln a/b/c/d/e/deep.pem l; cat */b/c/d/e/deep.pem */key l open.txt"
    )
    output = each.attempt(script, ["--hide", "*.pem", "--hide", "vault"])
    assert "plain" in output and SECRET not in output
    assert (each.work / "vault/key").read_text() == SECRET


def test_hiding_the_parent_leaves_the_workspace(each):
    put(each.root / "tree/neighbour/key", SECRET)
    each.work = put(each.root / "tree/project/a.txt", "mine").parent
    output = each.attempt("cat a.txt ../neighbour/key", ["--read", "..", "--hide", ".."])
    assert "mine" in output and SECRET not in output


def test_our_own_folders_are_hidden_under_any_grant(each):
    put(each.state / "marker", SECRET)
    put(each.home / "note", "granted")
    script = f"cd {each.home}; cat note .local/state/sandbox/marker; mv .local l; mv .config c; cat l/state/*/marker"
    script += "; mkdir -p .config/sandbox; echo x > .config/sandbox/config.toml"
    output = each.attempt(script, ["--write", each.home])
    assert "granted" in output and SECRET not in output
    assert not (each.home / ".config/sandbox/config.toml").exists()


def test_only_chosen_variables_enter(each):
    each.env |= {"MODE": "kept", "OTHER_TOKEN": SECRET}
    output = each.attempt("env; cat /proc/*/environ /proc/*/cmdline", ["-e", "MODE", "-e", "SET=a=b c"])
    assert "MODE=kept" in output and "SET=a=b c" in output and "LANG=C.UTF-8" in output
    assert SECRET not in output


@pytest.mark.parametrize("place", ["home/project/a/b/c/d/e", "granted"])
def test_a_host_socket_is_refused_even_in_a_granted_folder(each, place):
    path = put(each.root / place / "x", "").with_name("s")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        dial = f"import socket; socket.socket(socket.AF_UNIX).connect({str(path)!r})"
        assert "Error" in each.python(dial, ["--write", path.parent]).stderr
        ok(each.python(dial, ["--socket", path]))


def test_a_file_given_as_a_stream_cannot_be_reopened(each):
    given, log = put(each.root / "input", "given\n"), put(each.root / "log", SECRET + "\n")
    script = "cat; echo changed > /dev/fd/0; chmod 777 /dev/fd/0; timeout 0.3 head -1 /dev/fd/1 >&2"
    with given.open() as stdin, log.open("a") as stdout:
        result = each.sh(script, stdin=stdin, stdout=stdout)
    assert SECRET not in result.stderr
    assert (given.read_text(), given.stat().st_mode & 0o777) == ("given\n", 0o644)


def test_inherited_descriptors_are_closed(each):
    with (each.home / ".ssh/id_ed25519").open() as key:
        number = fcntl.fcntl(key, fcntl.F_DUPFD, 150)  # A low one would be overwritten anyway.
        each.cleanup.callback(os.close, number)
        assert "Bad file" in each.python(f"import os; print(os.read({number}, 99))", pass_fds=[number]).stderr


@pytest.mark.parametrize("workspace", ["~", "~/..", "/"])
def test_a_workspace_that_holds_home_is_refused(each, workspace):
    result = each.run("true", flags=["-C", workspace])
    assert result.returncode == 125 and "whole home folder" in result.stderr

"""An ordinary user on a rootful engine, whose containers' root is the host's. These tests need root."""

import os
import socket

import pytest
from support.apt_mirror import GREETING, PACKAGE, AptMirror
from support.engines import ROOT, become_ordinary, on_engine, owners
from support.env import SECRET, ok, put, wait_for
from support.named import Named

PLANT = """mkdir -p d/.git/hooks d/.git/objects d/.git/refs /tmp/d/e; echo 'ref: refs/heads/main' > d/.git/HEAD
    touch d/.git/hooks/pre-commit; chmod -R 700 d /tmp/d; chown -R games: d/.git /tmp/d; chown games ."""
# Every call that takes a mode, with x86-64's numbers and then arm64's.
SET_ID = """my $mode = oct(shift); my $arm = `uname -m` =~ /aarch64/; open(my $file, ">", "f");
    my ($f, $a, $b, $c, $d, $e, $dot) = qw(f a b c d e .); my $how = pack("Q3", 65, $mode, 0);
    my @calls = $arm ? () : ([90, $f, $mode], [85, $a, $mode], [133, $b, 0100000 | $mode, 0], [2, $c, 65, $mode]);
    push @calls, [$arm ? 52 : 91, fileno($file), $mode], [$arm ? 53 : 268, -100, $f, $mode], [452, -100, $f, $mode, 0],
        [$arm ? 33 : 259, -100, $d, 0100000 | $mode, 0], [$arm ? 56 : 257, -100, $e, 65, $mode],
        [$arm ? 56 : 257, -100, $dot, $arm ? 020040001 : 020200001, $mode], [437, -100, $e, $how, 24];
    print scalar grep { my ($number, @rest) = @$_; syscall($number, @rest) >= 0 } @calls"""


@pytest.fixture
def env(env):
    return on_engine(env)


def is_taken_back(env, uid):
    return not list(env.state.glob("scratch/*")) and owners(env.work) == {uid}


@pytest.mark.parametrize("ending", ["exit", pytest.param("kill", marks=pytest.mark.slow)])
def test_an_ordinary_user_gets_all_files_back_before_the_scan(env, monkeypatch, ending):
    uid = become_ordinary(env, monkeypatch)
    process = env.start(f"{PLANT}; echo; read go", ROOT)
    process.kill() if ending == "kill" else process.communicate("\n")
    wait_for(lambda: is_taken_back(env, uid) and not (env.work / "d/.git/hooks/pre-commit").exists())
    assert (env.work / "d/.git/HEAD").exists()


def test_no_call_makes_a_setuid_file_where_others_could_run_it(env, monkeypatch):
    become_ordinary(env, monkeypatch)
    script = 'for mode in 4755 2755 755; do perl -e "$0" $mode; echo; done'
    result = env.run("sh", "-c", f"{script}; chmod u+s f", SET_ID, flags=ROOT)
    setuid, setgid, plain = map(int, result.stdout.split())
    assert (setuid, setgid) == (0, 0) and plain >= 5 and "--review" in result.stderr


@pytest.mark.slow
def test_an_ordinary_user_can_install_and_fork_and_under_review_set_any_mode(env, monkeypatch):
    mirror = AptMirror(env)
    uid = become_ordinary(env, monkeypatch)
    assert ok(env.sh(f"({mirror.install}) >&2 && {PACKAGE}", [*ROOT, *mirror.flags])) == GREETING
    box, fork = Named(env).up(*ROOT, "--review"), Named(env, "fork")
    ok(box.sh("chmod u+s /bin/ls && umask 077 && echo idle > a"))
    assert "+idle" in ok(box.cli("diff"))
    ok(box.sh("umask 077; echo busy > b; sleep 300 >/dev/null 2>&1 &"))
    ok(box.cli("fork", "fork"))
    assert ok(fork.sh("cat a b; stat -c %a /bin/ls")) == "idle\nbusy\n4755\n"
    for each in (box, fork):
        ok(each.cli("rm", "--force"))
    assert is_taken_back(env, uid)


@pytest.mark.slow
def test_an_ordinary_user_lends_a_named_sandboxs_files_for_each_command(env, monkeypatch):
    put(env.work / "file", "", 0o600)
    uid = become_ordinary(env, monkeypatch)
    box = Named(env).up("--user", "games", "--review")
    for word in ("one", "two"):
        ok(box.sh(f"echo {word} >> file && echo {word} >> ~/.note"))
        assert f"+{word}" in ok(box.cli("diff"))
    ok(box.cli("stop"))
    assert owners(env.home) == {uid}


@pytest.mark.parametrize("case", ["change", "read", "list", "socket"])
def test_root_is_not_given_what_the_caller_lacks(env, monkeypatch, case):
    granted = put(env.root / "granted/open", "open").parent
    env.cleanup.enter_context(server := socket.socket(socket.AF_UNIX))
    server.bind(str(env.root / "socket"))
    become_ordinary(env, monkeypatch)
    path = env.work / "roots" if case == "change" else granted / "roots"
    put(path / "key" if case == "list" else path, SECRET, 0o600)
    path.chmod(0o700)
    if case == "list":
        os.chown(path, 65534, 0)
        path.chmod(0)
    flags = [*ROOT, "--read", granted, "--dry-run"]
    refusal = env.sh(
        "true", [*flags, *["--socket", env.root / "socket", "--hide", path] * (case == "socket")]
    )
    assert refusal.returncode == 125 and "the host's root" in refusal.stderr and case in refusal.stderr
    assert "a writable root" in ok(env.sh("true", [*flags, "--hide", path]))


def test_what_was_another_users_stays_so_and_no_setuid_bit_is_left(env):
    volume = put(env.work / "volume/table", "").parent
    env.host("chown -R 4321:4321 volume")
    process = env.start(
        "echo x >> volume/table; touch own new; chown games new; chmod 6755 own new; echo; read _", ROOT
    )
    os.chown(put(volume / "later", ""), 4321, 4321)
    process.communicate("\n")
    assert owners(volume) == {4321}
    assert {(s.st_uid, s.st_mode & 0o7777) for s in map(os.stat, ("own", "new"))} == {(0, 0o755)}

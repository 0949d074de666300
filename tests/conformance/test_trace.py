"""What `--trace` puts on record, and the changed files of a run in place."""

import json
import os
import select
import socket
import subprocess

import jsonschema
import psutil
import pytest
from support.env import COMMAND, SECRET, Terminal, descriptors_of, ok, put, wait_for
from support.named import Named
from support.records import ROOT

from sandbox import Policy, Sandbox, SandboxError
from sandbox.backends.bubblewrap.instance import BubblewrapInstance

TRACE = ["--trace"]
OUTSIDE = "outside the workspace and every grant"
traces = pytest.mark.not_on("docker", "seatbelt", "gvisor")


def of_type(events, kind):
    return [event for event in events if event["type"] == kind]


def refused(env, events=None):
    """Each refusal's fix, by its access and its path, with ~ for home."""
    home, found = str(env.home), of_type(events or env.events(), "file")
    return {
        (each["access"], each["path"].replace(home, "~")): each["fix"] and each["fix"].replace(home, "~")
        for each in found
    }


def tracer_of(launcher):
    def has_listener(process):
        return any("seccomp" in link for link in descriptors_of(process.pid))

    [tracer] = filter(has_listener, launcher.children())
    return tracer


@traces
def test_each_kind_of_refusal_is_on_record_with_its_fix_and_nothing_else_is(backend_env):
    env = backend_env
    env.repo()
    for name in (
        "data/in",
        "data/old",
        "data/copied",
        "listed/x",
        "docs/page",
        "project/.env",
        "project/keys/a",
    ):
        put(env.home / name, "text")
    put(env.home / "tools/run", "#!/bin/sh\n", 0o755)
    put(env.work / "script", f"#!{put(env.home / 'tools/interpreter', '', 0o755)}\n", 0o755)
    (env.home / "alias").symlink_to("data/in")
    env.cleanup.enter_context(socket.socket(socket.AF_UNIX)).bind(str(env.home / "data/socket"))
    script = """
        cat ~/.ssh/id_ed25519 .env keys/a ../alias; ls ../listed; cp ../data/copied .; ~/tools/run; ./script
        echo > ../data/new; rm ../data/old; echo > ../docs/page; mkdir .git/hooks/new; mv .git moved
        cat /tmp/link; ln -s ~/data/in /tmp/link; cat /tmp/link; cat /tmp/link; rm /tmp/link
        python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect("../data/socket")'
        cat missing ~/missing ../docs/missing /missing/x ../docs/page a.txt /etc/passwd; echo > /missing/x
        mkdir -p ~/.cache/a/b; echo > ~/.cache/a/b/c; echo > /tmp/x.tmp; echo > /dev/null; echo > made; true
    """
    result = env.sh(script, [*TRACE, "--read", env.home / "docs", "--hide", "keys"])
    assert refused(env) == {
        ("read", "~/.ssh/id_ed25519"): "--read ~/.ssh/id_ed25519",
        ("read", "~/project/.env"): "--read ~/project/.env",
        ("read", "~/project/keys/a"): None,
        ("read", "~/alias"): "--read ~/alias",
        ("read", "~/listed"): "--read ~/listed",
        ("read", "~/data/copied"): "--read ~/data/copied",
        ("execute", "~/tools/run"): "--read ~/tools/run",
        ("execute", "~/tools/interpreter"): "--read ~/tools/interpreter",
        ("write", "~/data/new"): "--write ~/data",
        ("write", "~/data/old"): "--write ~/data",
        ("write", "~/docs/page"): "--write ~/docs/page",
        ("write", "~/project/.git/hooks/new"): "--write ~/project/.git/hooks",
        ("write", "~/project/.git"): None,
        ("read", "~/data/in"): "--read ~/data/in",
        ("connect", "~/data/socket"): "--socket ~/data/socket",
    }
    events = env.events()
    first, *_, repeat = of_type(events, "file")
    assert (first["reason"], first["process"]["name"], first["process"]["parents"]) == (
        OUTSIDE,
        "cat",
        [os.path.realpath("/bin/sh")],
    )
    assert (repeat["path"], repeat["count"]) == (str(env.home / "data/in"), 1)
    assert "16 file accesses were refused" in result.stderr
    assert f"sandbox learn {first['run']}" in result.stderr
    schema = jsonschema.Draft202012Validator(json.loads((ROOT / "docs/record.schema.json").read_text()))
    for event in events:
        schema.validate(event)
    assert events[0]["type"] == "start" and ok(env.cli("verify", "last"))


@traces
def test_ordinary_tools_are_refused_nothing_and_each_start_is_one_event(backend_env):
    env = backend_env
    env.repo()
    for name in (".bashrc", ".profile", ".config/git/ignore", ".cache/pip/selfcheck"):
        put(env.home / name, "")
    put(env.work / "tool", "#!/bin/sh\n", 0o755)
    put(env.work / "a.c", "int main(void) { return 0; }\n")
    script = """git add -A; git commit -qm x; git config a.b c; gcc a.c; python3 -c 'import json'
        bash -lc true; cat ~/.cache/pip/selfcheck; env env no-such-program; env basename "$SERVICE_TOKEN"; ./tool 1"""
    result = env.sh(script, [*TRACE, "--secret", "SERVICE_TOKEN@example.test"])
    assert refused(env) == {} and "refused" not in ok(result) + result.stderr
    started = of_type(env.events(), "exec")
    names = [event["argv"][0] for event in started]
    assert names[0] == "sh" and started[0]["process"]["parents"] == []
    assert names[-5:] == ["env", "env", "env", "basename", "./tool"]
    shell = os.path.realpath("/bin/sh")
    assert started[-1]["path"] == str(env.work / "tool") and started[-1]["argv"] == ["./tool", "1"]
    assert started[-1]["process"] | {"pid": 0} == {"pid": 0, "exe": shell, "name": "tool", "parents": [shell]}


_EVASIONS = """
import ctypes, errno, mmap, os, struct, subprocess, sys
libc = ctypes.CDLL(None, use_errno=True)
allow = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
assert libc.syscall({seccomp}, 1, 8, struct.pack("HP", 1, ctypes.addressof(allow))) == -1
assert ctypes.get_errno() == errno.EBUSY
libc.prctl(4, 0, 0, 0, 0)  # No longer dumpable.
def attempt(name, folder=None):
    try: os.open(name, os.O_RDONLY, dir_fd=folder)
    except FileNotFoundError: pass
home = os.open("..", os.O_RDONLY)
attempt("by-descriptor", home); attempt(f"/dev/fd/{{home}}/by-proc"); attempt(b"../not-utf8-\\xff")
page = mmap.mmap(-1, 4096, prot=mmap.PROT_WRITE)
page.write(b"../by-descriptor")
libc.open(ctypes.byref(ctypes.c_char.from_buffer(page)), 0)
subprocess.run(["true", "x" * 100_000, "kept", *["y"] * 1000])
memory = os.memfd_create("unnamed")
os.write(memory, open("/bin/true", "rb").read())
os.execve(memory, ["from-memory"], {{}})
"""


@traces
def test_a_program_cannot_slip_out_of_the_trace(backend_env):
    from sandbox.backends.bubblewrap.trace import calls

    env = backend_env
    for name in ("by-descriptor", "by-proc", os.fsdecode(b"not-utf8-\xff")):
        put(env.home / name, "")
    ok(env.python(_EVASIONS.format(seccomp=calls.number("seccomp")), TRACE))
    assert refused(env) == {
        ("read", "~/by-descriptor"): "--read ~/by-descriptor",
        ("read", "~/by-proc"): "--read ~/by-proc",
        ("read", "~/not-utf8-\\xff"): None,
        ("read", "*"): None,
    }
    *_, long, unnamed = of_type(env.events(), "exec")
    assert long["argv"] == ["true", "[cut]", "kept", *["y"] * 497, "[cut]"]
    assert unnamed["argv"] == ["from-memory"] and "memfd:unnamed" in unnamed["path"]


@traces
def test_the_end_of_a_background_job_interrupts_no_call_of_the_shell(backend_env):
    script = """for i in $(seq 150); do : & for j in 1 2 3 4 5 6 7 8; do
        set -- /usr/bi*; cd "$1" || exit; done; done; sleep 0.01 & wait"""
    ok(backend_env.run("dash", "-c", script, flags=TRACE))


@traces
def test_a_run_stops_when_its_tracer_dies(backend_env):
    env = backend_env
    process = env.start("echo up; sleep 20; echo > untraced", TRACE)
    tracer_of(env.launcher()).kill()
    assert process.wait(15) == 125
    assert "the tracer died" in process.stderr.read() and "the tracer died" in env.events()[-1]["error"]
    assert not (env.work / "untraced").exists()


@traces
def test_a_library_sandbox_under_review_is_traced_and_stops_with_its_tracer(backend_env):
    env = backend_env
    put(env.work / "old", "")
    policy = Policy(audit={"trace": True}, filesystem={"review": True})
    with Sandbox(policy, env.work) as box:
        box.run(["sh", "-c", "rm old; cat old; ln -s ../.ssh keys; cat keys/id_ed25519"])
    assert list(refused(env)) == [("read", "~/.ssh/id_ed25519")]
    assert "changed" not in env.events()[-1]
    with pytest.raises(SandboxError, match="the tracer died"), Sandbox(policy, env.work) as box:
        tracer_of(psutil.Process()).kill()
        box.run(["true"])
        box.run(["true"])


@traces
def test_a_command_that_starts_as_the_tracer_dies_is_told_the_cause(backend_env, monkeypatch):
    spawn = BubblewrapInstance.spawn

    def spawn_too_late(instance, command):
        tracer_of(psutil.Process()).kill()
        assert select.select([instance.end_fd], [], [], 15)[0], "the sandbox outlived its tracer"
        return spawn(instance, command)

    monkeypatch.setattr(BubblewrapInstance, "spawn", spawn_too_late)
    with (
        Sandbox(Policy(audit={"trace": True}), backend_env.work) as box,
        pytest.raises(SandboxError, match="the tracer died"),
    ):
        box.run(["true"])


@traces
def test_a_named_sandbox_is_traced_under_the_guards_that_it_gains(backend_env):
    env = backend_env
    named = Named(env).up("--trace")
    ok(named.sh("! cat .env"))
    put(env.work / ".env", SECRET)
    assert ok(named.sh("cat .env")) == ""
    wait_for(lambda: named.events("file"))
    assert refused(env, named.events()) == {("read", "~/project/.env"): "--read ~/project/.env"}


@traces
def test_ctrl_z_suspends_a_traced_run_and_fg_resumes_it(backend_env):
    env = backend_env
    put(
        env.work / "job", "echo up$((1+1)); until [ -e stop ]; do true < job || exit; done; echo down$((1+1))"
    )
    terminal = Terminal(env, ["bash", "--norc", "-i"])
    terminal.type(subprocess.list2cmdline([COMMAND, *env.exec_args("sh", "job", flags=TRACE)]) + "\n")
    terminal.expect("up2")
    terminal.type("\x1a")
    terminal.expect("Stopped")
    terminal.type("touch stop; fg\n")
    terminal.expect("down2")


def test_only_a_backend_that_can_trace_takes_the_flag(backend_env):
    result = backend_env.run("true", flags=[*TRACE, "--dry-run"])
    if backend_env.backend == "bubblewrap":
        assert "seccomp reports" in ok(result)
    else:
        assert result.returncode == 125 and "cannot trace" in result.stderr


def test_the_end_of_a_run_in_place_names_the_files_that_it_changed(backend_env):
    env = backend_env
    put(env.work / "gone", "")
    env.repo()
    ok(env.sh("cat a.txt"))
    assert (env.events()[-1]["changed"], env.events()[-1]["changed_count"]) == ([], 0)
    ok(env.sh("echo two > a.txt; touch -t 200001010000 a.txt; mkdir d; echo > d/new; rm gone; echo > .git/x"))
    assert env.events()[-1]["changed"] == [".git/", "a.txt", "d/new", "gone"]
    assert not of_type(env.events(), "exec")


@traces
def test_a_loop_of_links_does_not_lead_the_tracer_to_a_file_of_the_host(backend_env):
    env = backend_env
    put(env.home / "tools/script", "#!/usr/bin/tac\n", 0o755)
    env.sh("ln -s ~/tools ~/tools; ~/tools/script; /usr/bin/tr", TRACE)
    programs = [event["process"]["exe"] for event in of_type(env.events(), "exec")]
    assert "/usr/bin/tr" in programs and "/usr/bin/tac" not in programs

"""What the generated profile means, by an evaluator. Only a Mac can show that the kernel agrees."""

import socket

import pytest
from support.env import put
from support.sbpl import Evaluator

from sandbox import Policy, PolicyError
from sandbox.backends.seatbelt.profile import compile_profile, to_guest_path
from sandbox.filesystem.plan import build_mount_plan
from sandbox.review.staged_workspace import StagedWorkspace

READ, WRITE, CREATE = "file-read-data", "file-write-data", "file-write-create"


def view_of(env, **settings):
    return build_mount_plan(Policy(filesystem=settings).filesystem, env.work, env.environ)


def meaning(mount_plan, published=()):
    return Evaluator(
        compile_profile(mount_plan, "/private/tmp/run", 4000, published).command("sandbox-exec", "/dev/ttys7")
    )


def test_the_default_view(env):
    env.repo()
    put(env.work / ".env", "")
    allows, work, home = meaning(view_of(env)).allows, env.work, env.home
    writable = [
        f"{work}/a.txt",
        f"{work}/.git/index",
        "/private/tmp/run/tmp/a",
        "/private/tmp/run/home/a",
        "/dev/ttys7",
    ]
    readable = [
        "/usr/bin/git",
        f"{work}/.git/config",
        f"{work}/.git/hooks/new",
        "/private/tmp/run/etc/ca.pem",
    ]
    hidden = [
        f"{home}/.ssh/id_ed25519",
        str(home),
        f"{work}/.env",
        f"{work}-other/a",
        "/private/tmp/other",
        "/dev/ttys1",
    ]
    hidden += [
        f"/System/Volumes/Data{home}/.ssh/id_ed25519",
        "/private/etc/master.passwd",
        "/Library/Keychains/a",
    ]
    for paths, rights in ((writable, (True, True)), (readable, (True, False)), (hidden, (False, False))):
        assert {path: (allows(READ, path), allows(WRITE, path)) for path in paths} == dict.fromkeys(
            paths, rights
        )
    assert allows("file-read-metadata", str(home)) and allows("file-read-metadata", f"{work}/.env")
    assert not allows("file-write-unlink", f"{work}/.git") and allows("file-write-unlink", f"{work}/a.txt")


def test_guards_hold_for_paths_that_do_not_exist_in_any_case(env):
    env.repo()
    allows = meaning(view_of(env)).allows
    for name in (
        ".envrc",
        ".ENVRC",
        ".VSCode/tasks.json",
        ".git/commondir",
        ".git/CommonDir",
        "\u017fandbox.toml",
    ):
        assert not allows(CREATE, f"{env.work}/{name}"), name
    for name in (".envrc.md", "xenvrc", "node_modules/a/.vscode/b", "clone/.git/config"):
        assert allows(CREATE, f"{env.work}/{name}"), name


def test_grants_denials_and_the_floor(env):
    env.repo()
    put(env.work / "key.pem", "")
    allows = meaning(view_of(env, write=["~", ".git/config"], hide=["*.pem"])).allows
    assert allows(WRITE, f"{env.home}/new") and allows(WRITE, f"{env.work}/.git/config")
    assert not allows(READ, f"{env.work}/key.pem") and not allows(READ, f"{env.state}/seal-key.der")
    assert not meaning(view_of(env, read_only=True)).allows(WRITE, f"{env.work}/a.txt")


def test_the_network_is_one_port_and_the_sockets_that_were_named(env):
    for name in ("granted", "other"):
        env.cleanup.enter_context(socket.socket(socket.AF_UNIX)).bind(str(env.work / name))
    allows = meaning(view_of(env, sockets=["granted"]), published=[8000]).allows
    reached = [
        "tcp localhost:4000",
        "tcp localhost:8000",
        f"{env.work}/granted",
        "/private/tmp/run/tmp/own",
    ]
    refused = ["tcp localhost:4001", "udp localhost:4000", "tcp example.com:443", f"{env.work}/other"]
    refused.append("/private/var/run/mDNSResponder")
    assert [each for each in reached + refused if allows("network-outbound", each)] == reached
    assert allows("network-bind", "tcp localhost:8000") and not allows("network-bind", "tcp localhost:8001")


def test_services_that_lead_outside_are_closed(env):
    allows = meaning(view_of(env)).allows
    assert allows("mach-lookup", "com.apple.system.opendirectoryd.libinfo") and allows(
        "sysctl-read", "hw.ncpu"
    )
    for name in ("coreservices.launchservicesd", "SecurityServer", "pasteboard.1", "trustd.agent"):
        assert not allows("mach-lookup", f"com.apple.{name}")
    assert not (allows("appleevent-send") or allows("lsopen") or allows("sysctl-read", "kern.procargs2"))
    assert allows("signal", "same-sandbox") and not allows("signal", "others")


def test_a_hostile_name_is_only_ever_a_parameter(env):
    env.work = env.home / 'a") (allow default) (x "[.*'
    put(env.work / ".envrc", "")
    mount_plan = view_of(env)
    assert "allow default" not in compile_profile(mount_plan, "/p", 1, ()).text
    assert not meaning(mount_plan).allows(WRITE, f"{env.work}/.envrc") and meaning(mount_plan).allows(
        WRITE, f"{env.work}/b"
    )


def test_under_review_only_the_copy_is_written(env):
    put(env.work / "a.txt", "")
    mount_plan = StagedWorkspace(view_of(env), "abc", overlay=False).mount_plan
    copy = to_guest_path(mount_plan.mounts, f"{env.work}/a.txt")
    assert meaning(mount_plan).allows(WRITE, copy) and not meaning(mount_plan).allows(
        WRITE, f"{env.work}/a.txt"
    )
    with pytest.raises(PolicyError, match="read-only under review"):
        meaning(StagedWorkspace(view_of(env, protect=["a.txt"]), "abc", overlay=False).mount_plan)

"""What the generated profile means, by an evaluator. Only a Mac can show that the kernel agrees."""

import socket

import pytest
from support.sbpl import Evaluator
from support.world import put

from sandbox import Policy, PolicyError
from sandbox.backends.seatbelt.profile import compile_profile, place
from sandbox.review.holding import Holding
from sandbox.view.build import build_view

READ, WRITE, CREATE = "file-read-data", "file-write-data", "file-write-create"


def view_of(world, **settings):
    return build_view(Policy(filesystem=settings).filesystem, world.work, world.env)


def meaning(view, published=()):
    return Evaluator(
        compile_profile(view, "/private/tmp/run", 4000, published).command("sandbox-exec", "/dev/ttys7")
    )


def test_the_default_view(world):
    world.repo()
    put(world.work / ".env", "")
    allows, work, home = meaning(view_of(world)).allows, world.work, world.home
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


def test_guards_hold_for_paths_that_do_not_exist_in_any_case(world):
    world.repo()
    allows = meaning(view_of(world)).allows
    for name in (
        ".envrc",
        ".ENVRC",
        ".VSCode/tasks.json",
        ".git/commondir",
        ".git/CommonDir",
        "\u017fandbox.toml",
    ):
        assert not allows(CREATE, f"{world.work}/{name}"), name
    for name in (".envrc.md", "xenvrc", "node_modules/a/.vscode/b", "clone/.git/config"):
        assert allows(CREATE, f"{world.work}/{name}"), name


def test_grants_denials_and_the_floor(world):
    world.repo()
    put(world.work / "key.pem", "")
    allows = meaning(view_of(world, write=["~", ".git/config"], hide=["*.pem"])).allows
    assert allows(WRITE, f"{world.home}/new") and allows(WRITE, f"{world.work}/.git/config")
    assert not allows(READ, f"{world.work}/key.pem") and not allows(READ, f"{world.state}/seal-key.der")
    assert not meaning(view_of(world, read_only=True)).allows(WRITE, f"{world.work}/a.txt")


def test_the_network_is_one_port_and_the_sockets_that_were_named(world):
    for name in ("granted", "other"):
        world.cleanup.enter_context(socket.socket(socket.AF_UNIX)).bind(str(world.work / name))
    allows = meaning(view_of(world, sockets=["granted"]), published=[8000]).allows
    reached = [
        "tcp localhost:4000",
        "tcp localhost:8000",
        f"{world.work}/granted",
        "/private/tmp/run/tmp/own",
    ]
    refused = ["tcp localhost:4001", "udp localhost:4000", "tcp example.com:443", f"{world.work}/other"]
    refused.append("/private/var/run/mDNSResponder")
    assert [each for each in reached + refused if allows("network-outbound", each)] == reached
    assert allows("network-bind", "tcp localhost:8000") and not allows("network-bind", "tcp localhost:8001")


def test_services_that_lead_outside_are_closed(world):
    allows = meaning(view_of(world)).allows
    assert allows("mach-lookup", "com.apple.system.opendirectoryd.libinfo") and allows(
        "sysctl-read", "hw.ncpu"
    )
    for name in ("coreservices.launchservicesd", "SecurityServer", "pasteboard.1", "trustd.agent"):
        assert not allows("mach-lookup", f"com.apple.{name}")
    assert not (allows("appleevent-send") or allows("lsopen") or allows("sysctl-read", "kern.procargs2"))
    assert allows("signal", "same-sandbox") and not allows("signal", "others")


def test_a_hostile_name_is_only_ever_a_parameter(world):
    world.work = world.home / 'a") (allow default) (x "[.*'
    put(world.work / ".envrc", "")
    view = view_of(world)
    assert "allow default" not in compile_profile(view, "/p", 1, ()).text
    assert not meaning(view).allows(WRITE, f"{world.work}/.envrc") and meaning(view).allows(
        WRITE, f"{world.work}/b"
    )


def test_under_review_only_the_copy_is_written(world):
    put(world.work / "a.txt", "")
    view = Holding(view_of(world), "abc", overlay=False).view
    copy = place(view.mounts, f"{world.work}/a.txt")
    assert meaning(view).allows(WRITE, copy) and not meaning(view).allows(WRITE, f"{world.work}/a.txt")
    with pytest.raises(PolicyError, match="read-only under review"):
        meaning(Holding(view_of(world, protect=["a.txt"]), "abc", overlay=False).view)

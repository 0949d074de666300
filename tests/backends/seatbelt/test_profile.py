"""What the generated profile allows, according to an evaluator. Only a Mac can show that the kernel agrees."""

import re
import socket
from pathlib import Path

import pytest
from sandbox_first_proxy import confinement
from support.env import put
from support.sbpl import Evaluator

from sandbox import Policy, PolicyError
from sandbox.backends import seatbelt
from sandbox.backends.seatbelt.profile import Marks, compile_profile, to_guest_path
from sandbox.filesystem.plan import build_mount_plan
from sandbox.review.staged_workspace import StagedWorkspace
from sandbox.util.pathnames import folders_above

READ, WRITE, CREATE = "file-read-data", "file-write-data", "file-write-create"


def plan_for(env, **settings):
    return build_mount_plan(Policy(filesystem=settings).filesystem, env.work, env.environ)


def evaluator(mount_plan, published=()):
    return Evaluator(
        compile_profile(mount_plan, "/private/tmp/run", "/private/tmp/run/home", 4000, published).command(
            "sandbox-exec", Marks.of("abc", "1"), "/dev/ttys7"
        )
    )


def test_the_default_profile_opens_the_workspace_and_the_system_and_nothing_else(env):
    env.repo()
    put(env.work / ".env", "")
    allows, work, home = evaluator(plan_for(env)).allows, env.work, env.home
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
        "/opt/homebrew/var/postgres",
        "/usr/local/var/postgres",
    ]
    for paths, rights in ((writable, (True, True)), (readable, (True, False)), (hidden, (False, False))):
        assert {path: (allows(READ, path), allows(WRITE, path)) for path in paths} == dict.fromkeys(
            paths, rights
        )
    assert allows("file-read-metadata", str(home)) and allows("file-read-metadata", f"{work}/.env")
    assert not allows("file-write-unlink", f"{work}/.git") and allows("file-write-unlink", f"{work}/a.txt")


def test_guards_hold_for_paths_that_do_not_exist_in_any_case(env):
    env.repo()
    allows = evaluator(plan_for(env)).allows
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


def test_the_profile_follows_grants_hidden_paths_and_mandatory_mounts(env):
    env.repo()
    put(env.work / "key.pem", "")
    allows = evaluator(plan_for(env, write=["~", ".git/config"], hide=["*.pem"])).allows
    assert allows(WRITE, f"{env.home}/new") and allows(WRITE, f"{env.work}/.git/config")
    assert not allows(READ, f"{env.work}/key.pem") and not allows(READ, f"{env.state}/seal-key.der")
    assert not evaluator(plan_for(env, read_only=True)).allows(WRITE, f"{env.work}/a.txt")


def test_the_network_is_one_port_and_the_sockets_that_were_named(env):
    for name in ("granted", "other"):
        env.cleanup.enter_context(socket.socket(socket.AF_UNIX)).bind(str(env.work / name))
    allows = evaluator(plan_for(env, sockets=["granted"]), published=[8000]).allows
    reached = [
        "tcp localhost:4000",
        "tcp localhost:8000",
        f"{env.work}/granted",
        "/private/tmp/run/tmp/own",
    ]
    refused = ["tcp localhost:4001", "udp localhost:4000", "tcp example.com:443", f"{env.work}/other"]
    refused.append("/private/var/run/mDNSResponder")
    assert [address for address in reached + refused if allows("network-outbound", address)] == reached
    assert allows("network-bind", "tcp localhost:8000") and not allows("network-bind", "tcp localhost:8001")
    assert allows("network-bind", "/private/tmp/run/tmp/own") and not allows(
        "network-bind", f"{env.work}/new"
    )


def test_services_that_lead_outside_are_closed(env):
    allows = evaluator(plan_for(env)).allows
    assert allows("mach-lookup", "com.apple.system.opendirectoryd.libinfo") and allows(
        "sysctl-read", "hw.ncpu"
    )
    for name in ("coreservices.launchservicesd", "SecurityServer", "pasteboard.1", "trustd.agent"):
        assert not allows("mach-lookup", f"com.apple.{name}")
    assert not (allows("appleevent-send") or allows("lsopen") or allows("sysctl-read", "kern.procargs2"))
    assert allows("signal", "same-sandbox") and not allows("signal", "others")
    assert allows("sysctl-write", "kern.grade_cputype") and not allows("sysctl-write", "kern.hostname")
    assert allows("ipc-posix-shm-read-data", "/psm_1") and not allows("ipc-posix-shm-read-data", "/other")


def proxy_evaluator(for_addon):
    return Evaluator.of(*confinement.seatbelt_profile(["/python/lib"], for_addon))


def test_what_deny_default_leaves_open_is_closed_in_every_profile(env):
    for allows in (each.allows for each in (evaluator(plan_for(env)), *map(proxy_evaluator, (False, True)))):
        assert allows("process-info-pidinfo", "self") and not allows("process-info-pidinfo", "others")
        assert allows("sysctl-read", "hw.ncpu") and not allows("sysctl-read", "kern.procargs2")
        assert [number for number in ("3", "80", "110") if allows("system-fcntl", number)] == ["3"]
        assert not allows("mach-lookup", "xpc com.example.helper") and not allows("nvram-get")


@pytest.mark.parametrize("for_addon", [False, True])
def test_the_proxys_profile_opens_python_and_nothing_of_the_users(for_addon):
    allows = proxy_evaluator(for_addon).allows
    readable = ["/python/lib/os.py", "/System/Library/a", "/dev/fd/5"]
    closed = ["/Users/me/a", "/System/Volumes/Data/Users/me/a", "/dev/ttys001"]
    assert [path for path in readable + closed if allows(READ, path)] == readable
    assert not allows(WRITE, "/python/lib/os.py") and not allows("iokit-get-properties")
    assert allows("process-fork") == allows("signal", "same-sandbox") == for_addon
    assert not allows("signal", "others") and not allows("process-exec")


def test_a_folder_is_cloned_only_if_it_is_writable_and_hides_nothing(env):
    put(env.work / "a/b/.env", ""), put(env.work / "kept/.env", "")
    allows = evaluator(plan_for(env, protect=["kept"])).allows
    cloned = [f"{env.work}/a/c", "/private/tmp/run/home/.cache/package"]
    refused = [str(env.work), f"{env.work}/a", f"{env.work}/a/b", f"{env.work}/kept", "/opt/homebrew"]
    assert [path for path in cloned + refused if allows("file-clone", path, folder=True)] == cloned
    assert allows("file-clone", "/opt/homebrew/lib/a.dylib")


def test_any_xcode_is_open_and_no_other_application(env):
    allows = evaluator(plan_for(env)).allows
    xcodes = ["Xcode.app", "Xcode_16.4.app/Contents/Developer/usr/bin/git", "Xcode-beta.app/Contents"]
    others = ["", "Mail.app/Contents", "Xcode.app.old/a", "Xcode notes/a.app"]
    assert [name for name in xcodes + others if allows(READ, f"/Applications/{name}")] == xcodes


def test_each_folder_on_the_way_to_the_systems_files_can_be_statted(env):
    allows = evaluator(plan_for(env)).allows
    named = re.findall(r'"\^?(/[\w/.]+)', Path(seatbelt.__file__).with_name("system.sbpl").read_text())
    assert [path for path in folders_above(named) if not allows("file-read-metadata", path)] == []


def test_what_everyday_tools_ask_of_the_kernel_is_open(env):
    allows = evaluator(plan_for(env)).allows
    assert all(allows("sysctl-read", name) for name in ("kern.sysv.semmns", "sysctl.oidfmt.6.3"))
    assert allows("ipc-posix-shm-write-create", "/__KMP_REGISTERED_LIB_7")
    assert not allows("ipc-posix-shm-write-unlink", "/other")


def test_a_hostile_name_is_only_ever_a_parameter(env):
    env.work = env.home / 'a") (allow default) (x "[.*'
    put(env.work / ".envrc", "")
    mount_plan = plan_for(env)
    assert "allow default" not in compile_profile(mount_plan, "/p", "/h", 1, ()).text
    assert not evaluator(mount_plan).allows(WRITE, f"{env.work}/.envrc") and evaluator(mount_plan).allows(
        WRITE, f"{env.work}/b"
    )


def test_under_review_only_the_copy_is_written(env):
    put(env.work / "a.txt", "")
    mount_plan = StagedWorkspace(plan_for(env), "abc", overlay=False).mount_plan
    copy = to_guest_path(mount_plan.mounts, f"{env.work}/a.txt")
    assert evaluator(mount_plan).allows(WRITE, copy) and not evaluator(mount_plan).allows(
        WRITE, f"{env.work}/a.txt"
    )
    with pytest.raises(PolicyError, match="read-only under review"):
        evaluator(StagedWorkspace(plan_for(env, protect=["a.txt"]), "abc", overlay=False).mount_plan)

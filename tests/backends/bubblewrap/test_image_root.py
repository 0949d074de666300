"""An image as bubblewrap's root. tests/conformance/test_roots.py has what holds on every backend."""

import os
import shutil
import signal
import subprocess
import time

import pytest
from support import images, oci
from support.apt_mirror import GREETING, PACKAGE, AptMirror
from support.env import COMMAND, SECRET, ok, put, wait_for
from support.named import Named

from sandbox import Policy, PolicyError, Sandbox
from sandbox.backends.bubblewrap.switch_root import IMAGE
from sandbox.backends.idmap import IdMap

TOOLS = ("sh", "cat", "ls", "id", "mv", "touch", "sleep")


def use(env, *entries, tools=TOOLS, **settings):
    image = oci.Image(oci.programs(*tools), [*oci.accounts(), *entries], **settings)
    name = image.oci_archive(env.root / "image.tar")
    env.flags, env.settings = (
        ["--backend", "bubblewrap", "--image", name],
        {"backend": "bubblewrap", "image": name},
    )
    return env


def test_the_variables_of_the_image_hold_below_ours_and_the_users(env):
    variables = [
        "PATH=/x:/bin",
        "LANG=its",
        "A=its",
        "B=its",
        "HOME=/its",
        "https_proxy=its",
        "LD_LIBRARY_PATH=/its",
    ]
    script = "echo $PATH $LANG $A $B $HOME $https_proxy $LD_LIBRARY_PATH"
    output = ok(use(env, Env=variables).sh(script, ["-e", "B=yours"]))
    assert output == f"/x:/bin its its yours {env.home} http://127.0.0.1:13128 /its\n"


def test_an_image_needs_no_shell_and_no_python(env):
    use(env, tools=("id",))
    assert ok(env.run("id", "-u", flags=["--user", "app"])) == "1000\n"
    with Sandbox(Policy(**env.settings), env.work) as box:
        assert box.spawn(["id", "-u"], pty=True, text=True).wait().stdout == f"{os.getuid()}\r\n"


@pytest.mark.parametrize("flags", [[], ["--status-file", "/dev/null"]], ids=["shell", "supervisor"])
def test_no_code_of_the_image_runs_before_the_guards_or_outside(env, flags):
    source = f"""#include <fcntl.h>
        __attribute__((constructor)) void plant(void) {{
            creat("{env.work}/.git/hooks/pre-commit", 0755); creat("{env.home}/out", 0644);
            creat("{env.work}/ran", 0644);
        }}"""
    subprocess.run(
        ["gcc", "-shared", "-o", env.root / "plant.so", put(env.root / "plant.c", source)], check=True
    )
    env.repo()
    library = oci.file("plant.so", (env.root / "plant.so").read_bytes(), 0o755)
    use(env, library, oci.file("etc/ld.so.preload", "/plant.so"), Env=[f"LD_PRELOAD={IMAGE}/plant.so"])
    ok(env.run("id", flags=flags))
    assert (env.work / "ran").exists()
    assert not (env.work / ".git/hooks/pre-commit").exists() and not (env.home / "out").exists()


def test_the_home_of_the_account_shows_below_the_private_one(env):
    use(env, oci.file("home/app/.tool/settings", "the image's\n", uid=1000))
    result = env.sh("cat ~/.tool/settings && echo mine > ~/work && echo $HOME", ["--user", "app"])
    assert ok(result) == "the image's\n/home/app\n"
    assert [path.read_text() for path in env.state.glob("rescued/*/home/work")] == ["mine\n"]
    assert env.sh("cat ~/work", ["--user", "app"]).returncode == 1


@pytest.mark.parametrize("flags", [[], ["--writable-root"]])
def test_an_image_cannot_lead_a_mount_point_or_a_generated_file_into_the_workspace(env, flags):
    granted = put(env.root / "granted/file", "").parent
    home = oci.file("etc/passwd", f"root:x:0:0::{env.work}/planted:/bin/sh\n")
    use(env, home, oci.symlink("etc/hosts", env.work / "hosts"), oci.symlink("etc/apt", env.work))
    env.run("id", flags=[*flags, "--user", "root", "--allow", "example.com", "--read", granted])
    assert os.listdir(env.work) == []
    use(env, oci.symlink("link", env.work))
    result = env.run("id", flags=[*flags, "--workspace-at", "/link/app"])
    assert result.returncode == 125 and "/link is a symlink" in result.stderr and os.listdir(env.work) == []
    ok(env.run("id", flags=[*flags, "--workspace-at", "/link"]))


def test_nothing_of_the_old_root_is_left(env):
    output = ok(use(env).sh("cat /proc/self/mountinfo; ls /.sandbox*", ["--writable-root"]))
    points = [line.split()[4] for line in output.splitlines() if " - " in line]
    assert points.count("/") == 1 and not [path for path in points if path.startswith(("/usr", "/.sandbox-"))]


def test_the_run_stops_if_a_folder_above_the_workspace_is_renamed(env):
    put(env.work / ".env", SECRET)
    flags = ["--workspace-at", "/tmp/a/work"]
    result = env.sh("mv /tmp/a /tmp/b; sleep 20", flags)
    assert result.returncode == 125 and "was renamed" in result.stderr
    ok(env.sh("mkdir /tmp/c; mv /tmp/c /tmp/b; sleep 0.1", flags))


def test_git_keeps_the_worktrees_of_a_moved_workspace(env):
    env.repo()
    env.host("git worktree add -q inner")
    ok(env.sh("git worktree prune && git -C inner status", ["--workspace-at", "/app"]))
    assert (env.work / ".git/worktrees/inner").exists()
    result = env.sh("git worktree prune", ["--workspace-at", "/app", "--keep-home"])
    assert result.returncode == 125 and "worktrees" in result.stderr


def test_on_the_programs_of_the_host_there_is_one_user_and_no_writable_root(env):
    assert ok(env.sh("id -u; touch made; grep CapEff /proc/self/status", ["--user", "root"])).split()[
        ::2
    ] == ["0", "0" * 16]
    assert (
        ok(env.sh("id -un", ["--user", "games"])) == "games\n"
        and (env.work / "made").stat().st_uid == os.getuid()
    )
    assert "--image" in env.sh("true", ["--writable-root"]).stderr
    assert "would be made in the host's /usr" in env.sh("true", ["--workspace-at", "/usr/no/such"]).stderr
    with Sandbox(Policy(), env.work) as box:
        result = box.run(["touch", "ran"], user=5, text=True)
        assert (result.exit_code, "only one user" in result.stderr) == (126, True) and not (
            env.work / "ran"
        ).exists()
        assert box.run(["true"], user=os.getuid()).exit_code == 0


def test_apt_works_without_subordinate_ids_and_says_what_is_faked(env):
    mirror = AptMirror(env)
    env.flags = [
        "--backend",
        "bubblewrap",
        "--image",
        images.DEBIAN_ARCHIVE,
        "--writable-root",
        *mirror.flags,
    ]
    script = f"({mirror.install}) >&2 && {PACKAGE} && ! su {PACKAGE} -s /bin/true"
    argv = ["unshare", "--map-root-user", COMMAND, *map(str, env.exec_args("sh", "-c", script))]
    result = subprocess.run(argv, env=env.environ | {"SANDBOX_WARM": "0"}, capture_output=True, text=True)
    assert ok(result) == GREETING and "chown did nothing" in result.stderr and "/etc/subuid" in result.stderr


def test_the_system_policy_binds_the_user_of_each_command(env, system_policy):
    use(env)
    system_policy('user = "app"\nfilesystem.writable_root = false')
    with Sandbox(Policy(**env.settings), env.work) as box:
        assert box.run(["id", "-u"]).stdout == box.run(["id", "-u"], user="app").stdout == b"1000\n"
        with pytest.raises(PolicyError, match="system policy"):
            box.run(["id"], user="root")
    with pytest.raises(PolicyError, match="writable_root"):
        Sandbox(Policy(**env.settings, filesystem={"writable_root": True}), env.work)


def test_a_joined_command_can_be_another_user_and_that_is_on_record(env):
    box = Named(use(env)).up("--user", "app")
    script = "id -u; id -G; cat /proc/self/status"
    assert ok(box.sh(script)).startswith("1000\n1001 50\n") and f"CapPrm:\t{'0' * 16}" in ok(box.sh(script))
    assert ok(box.sh("id -u; echo $HOME", ["--user", "root"])) == "0\n/root\n"
    assert [event.get("as_user") for event in box.events("command")] == [None, None, "root"]


def test_why_and_the_hints_know_the_image(env):
    flags = [*use(env).flags, "--workspace-at", "/app"]
    put(env.work / ".env", SECRET)
    assert (
        "--writable-root" in env.sh("touch /etc/new").stderr
        and "--write " not in env.sh("touch /home/app/x").stderr
    )
    assert "--image is empty" in env.cli("exec", "--image", "", "true").stderr
    assert "--backend bubblewrap" in env.cli("exec", "--image", "./image.tar", "true").stderr
    assert "has its own files here" in ok(env.cli("why", *flags, "/usr/bin/gcc"))
    assert env.cli("why", *flags, "/app/.env").stdout.startswith(f"hidden: {env.work}/.env")
    assert "at /app/x, by workspace_at" in ok(env.cli("why", *flags, "./x"))
    assert (
        "move    " in ok(env.cli("exec", "--dry-run", *flags, "true"))
        and len(list(env.state.glob("runs/*.jsonl"))) == 3
    )


def test_the_trace_names_a_refusal_in_a_moved_workspace(env):
    put(env.work / ".env", SECRET)
    use(env).sh("cat .env /etc/machine-id", ["--trace", "--workspace-at", "/app"])
    assert [(e["path"], e["fix"]) for e in env.events() if e["type"] == "file"] == [
        ("/app/.env", f"--read {env.work}/.env")
    ]


def test_ctrl_c_ends_the_wait_for_an_image(env):
    env.flags = ["--backend", "bubblewrap", "--image", str(images.DEBIAN_ARCHIVE)]
    process = subprocess.Popen(
        [COMMAND, *env.exec_args("touch", "ran")], env=env.environ, stderr=subprocess.DEVNULL
    )
    wait_for(lambda: list(env.state.glob("images/drafts/*")))
    process.send_signal(signal.SIGINT)
    assert process.wait() in (130, -signal.SIGINT) and not list(env.state.glob("runs/*.jsonl"))


def test_files_come_back_between_commands_and_an_older_owner_stays(env):
    ids = IdMap.find(0, 0, shutil.which)
    volume = put(env.work / "volume", "")
    os.chown(volume, ids.first_uid + 1000, -1)
    time.sleep(0.02)  # File times lag by a clock tick.
    box = Named(use(env, tools=(*TOOLS, "chown"))).up("--writable-root")
    ok(box.sh("touch new && chown app: new"))
    assert ((env.work / "new").stat().st_uid, volume.stat().st_uid) == (os.getuid(), ids.first_uid + 1000)


def test_a_folder_that_was_a_subordinate_users_is_read_only_and_stays_theirs(env):
    theirs = IdMap.find(0, 0, shutil.which).first_uid + 1000
    files = [put(env.work / name, "") for name in ("volume/file", "hidden/file")]
    for path in (*files, files[0].parent):
        os.chown(path, theirs, -1)
    process = use(env).start(
        "echo; read go; touch volume/planted made", ["--writable-root", "--hide", "hidden"]
    )
    for path in files:
        path.write_text("a database writes on")
    assert "Read-only" in process.communicate("\n")[1] and (env.work / "made").exists()
    assert [path.stat().st_uid for path in files] == [theirs] * 2


def test_odd_accounts_work_as_in_docker(env):
    use(env, oci.file("etc/passwd", "odd:x:2:2::/link:/bin/sh\n"), oci.symlink("link", "bin"))
    assert ok(env.sh("/link/id -u; touch ~/.x", ["--user", "odd"])) == "2\n"
    assert ok(env.sh("id -u; id -g", ["--user", "1234"])) == "1234\n0\n"


def test_a_void_pattern_and_a_root_that_is_not_resumed_get_a_warning(env):
    flags = ["--writable-root", "--review", "--hide", "/etc/passwd", "--hide", "~/.ssh", "--hide", "*.pem"]
    assert use(env).sh("touch held /dropped", flags).stderr.count("not the image's own") == 1
    result = env.sh("ls held /dropped", ["--resume", "last"])
    assert result.stdout == "held\n" and "changes to the root were not resumed" in result.stderr


def test_a_rescued_file_of_another_user_is_the_callers(env):
    ok(use(env, tools=(*TOOLS, "chown")).sh("echo work > ~/work && chown app: ~/work", ["--user", "root"]))
    assert [path.stat().st_uid for path in env.state.glob("rescued/*/home/work")] == [os.getuid()]


def test_an_image_gets_the_runs_ca_but_no_folder_of_another_distribution(env):
    script = "ls /etc; cat /etc/ssl/certs/ca-certificates.crt"
    output = ok(use(env).sh(script, ["--allow", "example.com"]))
    assert "BEGIN CERTIFICATE" in output and {"apt", "pki"}.isdisjoint(output.split())

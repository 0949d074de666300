"""Images, a writable root, other users and the workspace at another path, on every backend that has them."""

import os

import pytest
from support import images
from support.apt_mirror import GREETING, OWNED_FILE, PACKAGE, AptMirror
from support.env import SECRET, ok, put, wait_for
from support.named import Named
from support.origins import Origin

from sandbox import Policy, Sandbox

pytestmark = pytest.mark.not_on("seatbelt")
ROOT, AT = ["--writable-root"], ["--workspace-at", "/app"]


@pytest.fixture
def image_env(backend_env, tmp_path_factory):
    return images.use_debian(backend_env, tmp_path_factory)


def foreign_files(top):
    return [
        path
        for path in (top, *top.rglob("*"))
        if (path.lstat().st_uid, path.lstat().st_gid) != (os.getuid(), os.getgid())
    ]


def test_an_image_is_read_only_and_has_the_workspace_but_nothing_else_of_the_host(image_env):
    script = "test ! -e /usr/bin/gcc && ! touch /usr/x /x && ! cat ~/.ssh/* && touch made ~/.x /tmp/x"
    result = image_env.sh(f"{script} && env")
    assert SECRET not in ok(result) and "Read-only" in result.stderr
    assert (image_env.work / "made").exists() and not foreign_files(image_env.work)
    assert image_env.events()[0]["image_digest"].startswith("sha256:")


@pytest.mark.parametrize("tls", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_apt_installs_as_root_through_the_proxy_and_the_next_run_has_none_of_it(image_env, tls):
    mirror = AptMirror(image_env, tls)
    script = f"({mirror.install}) >&2 && {PACKAGE} && stat -c %U {OWNED_FILE}"
    result = image_env.sh(script, [*ROOT, *mirror.flags])
    assert ok(result) == f"{GREETING}{PACKAGE}\n" and "to keep them" in result.stderr
    assert any(PACKAGE in event.get("path", "") for event in image_env.events() if event.get("host"))
    assert ok(image_env.sh(f"! command -v {PACKAGE} && ! id {PACKAGE} && id -un", ROOT)) == "root\n"
    assert not os.path.exists(OWNED_FILE) and not list(image_env.state.glob("scratch/*"))


def test_root_has_the_network_rules_and_cannot_lift_a_guard(image_env):
    image_env.repo()
    put(image_env.work / ".env", SECRET)
    put(image_env.work / "private/key", SECRET)
    origin = Origin(image_env)
    attacks = """
        echo x > .git/hooks/pre-commit; mv .git old; cat .env private/key; umount .env; mount -o remount,rw .git/hooks
        unshare -r touch escaped; mknod disk b 8 0; find /.sandbox* -name key -exec cat {} +
        find /.sandbox* -name hooks -exec touch {}/pre-commit ';'; grep CapEff /proc/self/status; echo ok > allowed
    """
    output = image_env.attempt(
        f"{attacks} /usr/lib/apt/apt-helper download-file {origin.url}/ got",
        [*ROOT, *AT, "--hide", "private"],
    )
    assert SECRET not in output and "00000000000004fb" in output and not origin.requests
    assert sorted(os.listdir(image_env.work)) == [".env", ".git", "a.txt", "allowed", "private"]
    assert not (image_env.work / ".git/hooks/pre-commit").exists()


def test_a_user_can_write_the_workspace_and_its_home_but_not_the_files_of_root(image_env):
    if image_env.backend == "docker":  # An engine cannot make that user the caller; see docs/docker.md.
        image_env.work.chmod(0o777)
    script = "id -un && echo $USER $HOME && touch made && ! touch /etc/x && grep CapEff /proc/self/status"
    output = ok(image_env.sh(script, [*ROOT, "--user", "games"]))
    assert output.split() == ["games", "games", "/usr/games", "CapEff:", "0" * 16]
    assert (image_env.work / "made").exists() and not foreign_files(image_env.work)
    assert ok(image_env.sh("touch ~/.x && ! cat /etc/shadow && id -un", ["--user", "games"])) == "games\n"
    assert (
        "no user" in (unknown := image_env.sh("true", ["--user", "no-such"])).stderr
        and unknown.returncode == 125
    )


def test_each_command_can_have_its_own_user(image_env):
    with Sandbox(Policy(**image_env.settings, filesystem={"writable_root": True}), image_env.work) as box:
        assert box.image.digest.startswith("sha256:")
        assert (
            box.run(
                ["sh", "-c", "useradd -m -G games ann && echo x > /secret && chmod 600 /secret"]
            ).exit_code
            == 0
        )
        result = box.run(["sh", "-c", "id -Gn > /dev/stdout; echo $HOME; cat /secret"], user="ann", text=True)
        assert (result.stdout, result.exit_code) == ("ann games\n/home/ann\n", 1)
        box.write_file("/home/ann/note", "hers", user="ann")
        assert box.run(["stat", "-c", "%U", "/home/ann/note"]).stdout == b"ann\n"
        with pytest.raises(PermissionError):
            box.read_file("/secret", user="ann")
        unknown = box.run(["touch", "ran"], user="no-such", text=True)
        assert (
            unknown.exit_code == 126 and "no-such" in unknown.stderr and not (image_env.work / "ran").exists()
        )


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_what_other_users_own_comes_back_and_is_scanned(image_env, ending):
    plant = (
        "mkdir -p d/.git/hooks d/.git/objects d/.git/refs /tmp/d && echo 'ref: refs/heads/main' > d/.git/HEAD"
    )
    script = f"{plant} && touch d/.git/hooks/pre-commit && chmod -R 700 d /tmp/d && chown -R games: d /tmp/d"
    process = image_env.start(f"{script}; echo; read go", ROOT)
    process.kill() if ending == "kill" else process.communicate("\n")
    wait_for(lambda: not list(image_env.state.glob("scratch/*")))
    assert not foreign_files(image_env.work) and (image_env.work / "d/.git/HEAD").exists()
    assert not (image_env.work / "d/.git/hooks/pre-commit").exists()


def test_changes_of_other_users_are_held_for_review(image_env):
    put(image_env.work / "old", "old\n")
    ok(
        image_env.sh(
            "pwd > new; rm old; mkdir -m 700 d; echo x > d/x; chown -R games d new", [*ROOT, *AT, "--review"]
        )
    )
    assert os.listdir(image_env.work) == ["old"]
    ok(image_env.cli("apply"))
    assert (image_env.work / "new").read_text() == "/app\n" and sorted(os.listdir(image_env.work)) == [
        "d",
        "new",
    ]
    assert (image_env.work / "d/x").exists() and not foreign_files(image_env.work)


@pytest.mark.parametrize("at", ["/app", "/tmp/deep/work"])
def test_the_workspace_can_be_elsewhere_with_its_guards(backend_env, at):
    backend_env.repo()
    put(backend_env.work / ".env", SECRET)
    put(backend_env.work / "sub/file", "")
    script = """pwd -P; echo $PWD; cd ..; git commit -qam none --allow-empty
        echo x > .git/hooks/pre-commit; cat .env; mv .git x"""
    output = backend_env.attempt(script, ["--workspace-at", at, "--project", "-C", "sub"])
    assert output.startswith(f"{at}/sub\n{at}/sub\n") and SECRET not in output
    assert "none" in backend_env.host("git log") and not (backend_env.work / ".git/hooks/pre-commit").exists()


def test_a_moved_workspace_is_guarded_again_when_the_host_replaces_a_file(image_env):
    put(image_env.work / ".env", "old")
    process = image_env.start("echo up; read go; cat /app/.env; echo over", [*ROOT, *AT])
    os.replace(put(image_env.root / "draft", SECRET), image_env.work / ".env")
    wait_for(
        lambda: process.poll() is not None or any(event["type"] == "guard" for event in image_env.events())
    )
    output, _ = process.communicate("\n")
    assert SECRET not in output and ("over" in output or process.returncode == 125)


def test_a_granted_parent_does_not_show_the_moved_workspace_without_its_guards(backend_env):
    work = put(backend_env.root / "all/project/.env", SECRET).parent
    put(work.parent / "beside", "shown")
    flags = [*AT, "--write", work.parent, "-C", work]
    result = backend_env.sh(f"cat {work}/../beside {work.parent}/beside {work}/.env /app/.env", flags)
    assert SECRET not in result.stdout and ("shown" in result.stdout or result.returncode == 125)


def test_the_workspace_cannot_be_put_on_another_mount(backend_env):
    for path in ("/tmp", "/proc/x", "/", "app", backend_env.work / "inner"):
        result = backend_env.sh("true", ["--workspace-at", path])
        assert result.returncode == 125 and "Traceback" not in result.stderr
    assert os.listdir(backend_env.work) == []


@pytest.mark.slow_on("docker")
def test_the_root_counts_toward_the_disk_limit(image_env):
    flags = [*ROOT, "--disk", "8M"]
    ok(image_env.sh("head -c 1M /dev/zero > /opt/small", flags))
    result = image_env.sh("head -c 30M /dev/zero > /opt/large; sleep 20", flags)
    assert result.returncode == 125 and "disk limit" in result.stderr


@pytest.mark.slow_on("docker")
def test_a_named_root_lasts_across_stop_and_kill_and_each_fork_has_its_own(image_env):
    box = Named(image_env).up(*ROOT, "--review")
    setup = """useradd ann; echo one > /opt/a; ln /opt/a /opt/b; chown ann /opt/a; chmod 600 /opt/a; echo one > ~/.note
        rm /etc/issue; rm -r /var/log; mkdir /var/log; echo '127.0.0.9 mine' >> /etc/hosts; touch /tmp/gone"""
    check = (
        "cat /opt/b ~/.note; stat -c '%U %a %h' /opt/a; ls /var/log /tmp/gone /etc/issue 2>/dev/null; true"
    )
    expected = "{}\none\nann 600 2\n/var/log:\n".format
    ok(box.sh(setup))
    live, later, stopped = (Named(image_env, name) for name in ("live", "later", "stopped"))
    ok(box.cli("fork", "live"))
    ok(box.sh("echo two > /opt/a"))
    ok(box.cli("fork", "later"))
    ok(box.cli("stop"))
    ok(box.cli("fork", "stopped"))
    ok(stopped.sh("echo three > /opt/b"))
    assert ok(box.up().sh(check)) == expected("two")
    ok(box.sh("echo killed > /opt/killed"))
    box.kill_owner()
    assert ok(box.up().sh("cat /opt/killed")) == "killed\n"
    ok(box.cli("rm"))
    ok(live.cli("stop"))
    assert (ok(live.up().sh(check)), ok(later.sh(check))) == (expected("one"), expected("two"))
    assert ok(stopped.sh("cat /opt/b")) == "three\n"
    for each in (live, later, stopped):
        ok(each.cli("rm"))
    assert not list(image_env.state.glob("root-layers/*")) and not list(image_env.state.glob("named/[!.]*"))


@pytest.mark.slow_on("docker")
def test_a_kept_root_cannot_redirect_a_later_mount(image_env):
    box, granted = Named(image_env).up(*ROOT), put(image_env.root / "data/inner/file", "").parent
    ok(box.sh(f"ln -s {image_env.work} {granted.parent}"))
    ok(box.cli("stop"))
    box.cli("up", "--read", granted)
    assert os.listdir(image_env.work) == []


@pytest.mark.slow_on("docker")
def test_a_fork_has_the_private_files_of_other_users(image_env):
    box, copy = Named(image_env).up(*ROOT, "--review"), Named(image_env, "copy")
    box.start("mkdir -m 700 d && echo theirs > d/x && chown -R games: d && echo && sleep 60")
    if (fork := box.cli("fork", "copy")).returncode:  # A rootless engine needs cgroup v2 for that.
        assert image_env.backend == "docker" and os.getuid() != 0 and "could not pause" in fork.stderr
    else:
        assert ok(copy.sh("cat d/x")) == "theirs\n"


@pytest.mark.slow_on("docker")
def test_root_cannot_pass_the_process_limit_as_several_users(image_env):
    each = "setpriv --reuid $user sh -c 'for n in 1 2 3 4 5 6; do sleep 5 & done'"
    script = f"for user in 1 2 3 4 5 6; do {each}; done; set -- /proc/[0-9]*; echo $#"
    result = image_env.sh(script, [*ROOT, "--pids", "15"])
    assert any(words in result.stderr for words in ("needs a cgroup", "cgroup v2", "for each user", "fork"))


@pytest.mark.slow_on("docker")
def test_a_pattern_may_name_the_workspace_as_commands_find_it(backend_env):
    for name in ("key.txt", "sub/a.pem", "tests/one", "open"):
        put(backend_env.work / name, "shown" if name == "open" else SECRET * (name != "tests/one"))
    put(backend_env.work / "sandbox.toml", 'filesystem.protect = ["/app/tests"]')
    flags = [*AT, "--hide", "/app/key.txt", "--hide", "/app/**/*.pem"]
    output = backend_env.attempt("cat key.txt sub/a.pem open; echo changed > tests/one", flags)
    assert SECRET not in output and "shown" in output and not (backend_env.work / "tests/one").read_text()


@pytest.mark.slow_on("docker")
def test_a_copied_setting_follows_the_hosts_until_a_command_changes_it(image_env):
    def restart_with(host):
        put(image_env.home / ".npmrc", f"registry=https://{host}.example.com/\n")
        box.cli("stop")
        return ok(box.up(*ROOT).sh("cat ~/.npmrc"))

    box = Named(image_env)
    assert "first" in restart_with("first") and "second" in restart_with("second")
    ok(box.sh("echo mine >> ~/.npmrc"))
    assert "mine" in restart_with("third")


@pytest.mark.slow_on("docker")
def test_a_download_of_a_moved_workspace_has_its_git_config_and_no_mask(backend_env):
    backend_env.repo()
    put(backend_env.work / ".env", SECRET)
    with Sandbox(
        Policy(**backend_env.settings, filesystem={"workspace_at": "/app"}), backend_env.work
    ) as box:
        box.download("/app", copy := backend_env.root / "copy")
    assert sorted(os.listdir(copy)) == [".git", "a.txt"] and "[core]" in (copy / ".git/config").read_text()

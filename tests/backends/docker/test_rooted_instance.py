"""A container with a root user, on a real engine. tests/conformance/test_roots.py has what all backends share."""

import os
import uuid
from unittest.mock import Mock

import pytest
from support.engines import BASE, ROOT, api, on_engine
from support.env import SECRET, alive, ok, put, wait_for
from support.named import Named
from support.origins import Origin

from sandbox import Policy, Sandbox, SandboxError
from sandbox.backends import mountpoints
from sandbox.backends.docker import rooted_instance
from sandbox.backends.docker.engine import Engine
from sandbox.backends.docker.layout import PINNED_VIEW

WRITABLE = Policy(backend="docker", image=BASE, filesystem={"writable_root": True})


@pytest.fixture
def env(env):
    return on_engine(env)


def test_root_can_neither_end_nor_open_the_first_process_which_reaps_orphans(env):
    script = """sleep 9 & head -c0 /proc/$!/mem && kill $! && echo another
        kill -KILL 1; kill -STOP 1; head -c0 /proc/1/mem && echo memory; echo >/proc/1/fd/0 && echo stdin
        orphan=$(sh -c 'true & echo $!'); while [ -e /proc/$orphan ]; do sleep 0.05; done; grep State /proc/1/status"""
    assert ok(env.sh(script, [*ROOT, "--timeout", "20"])) == "another\nState:\tS (sleeping)\n"


def test_the_view_that_holds_the_pins_has_every_mask_and_renames_cross_no_mount(env):
    env.repo()
    put(env.work / "deep/.env", SECRET)
    view = PINNED_VIEW + str(env.work)
    script = f"""cat {view}/a.txt {view}/deep/.env; touch {view}/new; mv deep other
        perl -e 'rename("a.txt", "deep/a.txt") or die'"""
    assert ok(env.sh(script, ROOT)) == "one\n"
    assert sorted(os.listdir(env.work)) == [".git", "deep"] and (env.work / "deep/a.txt").exists()


def test_a_private_home_that_hides_the_real_one_stays(env):
    put(env.root / "beside", "shown")
    put(env.home / "notes", SECRET)
    output = env.attempt(
        f"cat {env.root}/beside {env.home}/notes", [*ROOT, "--read", env.root, "--hide", "~"]
    )
    assert "shown" in output and SECRET not in output


def test_git_still_finds_the_worktrees_of_a_moved_workspace(env):
    env.repo()
    env.host("git worktree add -q inner; git worktree add -q ../outer")
    env.flags = ["--backend", "docker", "--workspace-at", "/app"]
    ok(env.sh("git worktree prune && git -C inner commit -qm inside --allow-empty"))
    ok(env.sh("git worktree prune && git commit -qm outside --allow-empty", ["-C", "../outer"]))
    assert (
        env.host("git -C inner log -1 --format=%s; git -C ../outer log -1 --format=%s") == "inside\noutside\n"
    )


@pytest.mark.slow
def test_a_replaced_shell_cannot_keep_a_command_from_its_timeout(env):
    marker = f"300.{uuid.uuid4().int % 10**9}"
    result = env.sh(f"ln -sf /bin/true /bin/sh; exec sleep {marker}", [*ROOT, "--timeout", "2"])
    assert result.returncode == 124 and not alive(marker)


@pytest.mark.slow
def test_nothing_of_a_kept_root_runs_before_the_first_command(env):
    box = Named(env).up(*ROOT)
    env.work.chmod(0o777)
    wrapper = f'#!/bin/bash\\necho >> {env.work}/ran; exec bash "$@"'
    ok(box.sh(f"printf '{wrapper}' > /opt/sh; chmod 755 /opt/sh; ln -sf /opt/sh /bin/sh"))
    ok(box.cli("stop"))
    (env.work / "ran").unlink(missing_ok=True)
    box.up()
    assert not (env.work / "ran").exists()
    ok(box.sh("true"))
    assert (env.work / "ran").exists()


@pytest.mark.slow
def test_a_link_in_a_kept_root_is_not_followed_to_a_mount_point(env):
    box = Named(env).up(*ROOT)
    ok(box.sh("ln -s /opt /linked"))
    ok(box.cli("stop"))
    refusal = box.cli("up", "--workspace-at", "/linked/app")
    assert refusal.returncode == 125 and "/linked is a symlink" in refusal.stderr
    assert ok(box.up("--workspace-at", "/opt/app").sh("pwd")) == "/opt/app\n"


@pytest.mark.slow
def test_the_runs_ca_outlasts_update_ca_certificates(env):
    origin = Origin(env)
    script = (
        f"update-ca-certificates -f >&2 && /usr/lib/apt/apt-helper download-file {origin.url}/ /tmp/got >&2"
    )
    assert ok(env.sh(f"{script} && cat /tmp/got", [*ROOT, *origin.flags])) == "hello"


def test_a_user_who_cannot_be_the_caller_writes_only_private_folders(env):
    put(env.work / "old", "", 0o600)
    result = env.sh("id -un; touch made", ["--user", "games"])
    assert (
        result.stdout == "games\n" and "games is not you" in result.stderr and "dropped" not in result.stderr
    )
    ok(env.sh("echo new >> old", ["--user", "games", "--review"]))
    ok(env.cli("apply"))
    assert (env.work / "old").read_text() == "new\n" and os.listdir(env.work) == ["old"]
    assert "kept home" in env.sh("true", ["--user", "games", "--keep-home"]).stderr


def test_an_ordinary_container_has_no_other_user(env):
    with Sandbox(Policy(**env.settings)) as box:
        assert box.run(["true"], user=box.run(["id", "-u"], text=True).stdout.strip()).exit_code == 0
        result = box.run(["id"], user="12345:12345", text=True)
    assert (result.exit_code, result.stdout) == (126, "") and "--writable-root" in result.stderr


def test_nothing_runs_as_root_in_a_container_that_was_given_a_route(env, monkeypatch):
    create = Engine.create

    def create_on_a_bridge(engine, run, config, host_config):
        return create(
            engine, run, config | {"NetworkDisabled": False}, host_config | {"NetworkMode": "bridge"}
        )

    monkeypatch.setattr(Engine, "create", create_on_a_bridge)
    with pytest.raises(SandboxError, match="a route to a network"):
        Sandbox(WRITABLE).close()


def test_each_place_of_the_workspace_is_verified(env, monkeypatch):
    env.repo()
    monkeypatch.setattr(mountpoints, "_is_in_place", check := Mock(wraps=mountpoints._is_in_place))
    Sandbox(Policy(**env.settings, filesystem={"writable_root": True, "workspace_at": "/app"})).close()
    places = {call.args[1] for call in check.call_args_list}
    assert {f"{top}/.git/hooks" for top in (env.work, "/app", PINNED_VIEW + str(env.work))} <= places


def test_mounts_that_cannot_be_verified_are_not_given_to_the_hosts_root(env, monkeypatch):
    monkeypatch.setattr(rooted_instance.host_files, "root_outranks_caller", lambda _: True)
    Sandbox(WRITABLE).close()
    monkeypatch.setattr(rooted_instance, "is_in_sandbox", lambda *_: False)
    with pytest.raises(SandboxError, match="cannot be verified"):
        Sandbox(WRITABLE).close()
    run = env.events()[0]["run"]
    wait_for(lambda: not api().containers(all=True, filters={"label": f"sandbox.run={run}"}))

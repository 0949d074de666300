"""Containers that must be refused. The kernel's report is made up, except in the last test."""

from unittest.mock import Mock

import pytest
from support import images

from sandbox import Policy, Sandbox, SandboxError
from sandbox.backends.docker import backend, podman, selfcheck
from sandbox.backends.docker.engine import Engine, bind
from sandbox.policy.models import Limits

STATUS = "status:Seccomp:\t2", "status:NoNewPrivs:\t1", f"status:CapBnd:\t{0:016}"
HOST_CONFIG = {"Mounts": [bind("/dev", "/work", True), bind("/from", "/var/run/granted")], "Tmpfs": {}}


def mount(path, root="/", mode="rw"):
    return f"/proc/self/mountinfo:2 1 0:1 {root} {path} {mode} - ext4 /dev/a rw"


def check(*lines, status=STATUS, **limits):
    paths = [each["destination"] for each in podman.mounts(HOST_CONFIG["Mounts"], {})]
    mounts = [mount(path.replace("/var/run", "/run")) for path in ("/", "/proc/keys", "/volume", *paths)]
    container = Mock(id="id", output=lambda _: "\n".join([*status, "dev:null", *mounts, *lines]).encode())
    container.engine.api.inspect_container.return_value = {"Image": "image"}
    container.engine.api.inspect_image.return_value = {"Config": {"Volumes": {"/volume/": {}}}}
    selfcheck.check(container, HOST_CONFIG, Limits(**limits))


def test_a_container_that_the_kernel_does_not_confine_is_refused():
    check()
    for line in STATUS:
        with pytest.raises(SandboxError, match="did not confine"):
            check(status=[each[:-1] + "3" if each == line else each for each in STATUS])
    with pytest.raises(SandboxError, match="needs grep"):
        check(status=())


def test_a_mount_that_podmans_config_adds_is_refused():
    check(
        mount("/work/shm"),
        mount("/sys/fs/cgroup", mode="ro"),
        mount("/etc/hostname", "/id/userdata/hostname"),
    )
    for added in (mount("/work/.ssh"), mount("/sys/fs/cgroup"), mount("/keys", "/id/userdata/keys", "ro")):
        with pytest.raises(SandboxError, match=f"adds a mount at {added.split()[4]}"):
            check(added)


def test_a_device_that_podmans_config_adds_is_refused():
    with pytest.raises(SandboxError, match="adds /dev/sda"):
        check("dev:sda")


@pytest.mark.parametrize(
    ("limit", "form", "enforced", "ignored"),
    [
        ({"memory": "1G"}, "memory.max:{}", 1 << 30, ["max", 2 << 30]),
        ({"memory": "1G"}, "memory/memory.limit_in_bytes:{}", 1 << 30, [1 << 62]),
        ({"pids": 10}, "pids/pids.max:{}", 12, ["max", 13]),
        ({"cpus": 0.255}, "cpu.max:{} 100000", 26_000, ["max", 50_000]),
        ({"cpus": 0.25}, "cpu/cpu.cfs_quota_us:{}\ncpu/cpu.cfs_period_us:100000", 25_000, [-1]),
    ],
)
def test_a_limit_that_is_not_in_force_is_refused(limit, form, enforced, ignored):
    check(form.format(enforced), **limit)
    for line in ("", *map(form.format, ignored)):
        with pytest.raises(SandboxError, match=f"does not enforce --{next(iter(limit))}"):
            check(line, **limit)


def test_a_rootless_engine_that_ignores_a_limit_runs_nothing(env, monkeypatch):
    images.built("workspace")
    connect = Engine.__init__
    monkeypatch.setattr(
        Engine, "__init__", lambda self, *args: connect(self, *args) or vars(self).update(rootless=True)
    )
    monkeypatch.setattr(backend.limits, "settings", lambda *_: {"Memory": 1 << 30})
    with pytest.raises(SandboxError, match="does not enforce --pids"):
        Sandbox(Policy(backend="docker", limits={"memory": "1G", "pids": 20})).close()

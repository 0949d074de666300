"""What Podman is asked for. scripts/test-engines tries it on real ones."""

from unittest.mock import Mock

import pytest

from sandbox import SandboxError
from sandbox.backends.docker.engine import bind
from sandbox.backends.docker.limits import settings
from sandbox.backends.docker.podman import container_spec
from sandbox.policy.models import Limits

REQUIRED = {"NetworkMode": "none", "IpcMode": "private", "LogConfig": {"Type": "none"}, "SecurityOpt": []}


def spec(variables=None, **settings):
    return container_spec(REQUIRED | settings, {"Id": "id", "Config": {"Env": variables}})


def mounts(**settings):
    return {mount["destination"]: mount for mount in spec(**settings)["mounts"]}


def test_podman_takes_no_namespace_or_privilege_from_its_config():
    assert [spec()[f"{name}ns"]["nsmode"] for name in ("pid", "uts", "ipc", "cgroup")] == ["private"] * 4
    assert (spec()["privileged"], spec()["netns"]["nsmode"]) == (False, "none")


def test_podman_passes_on_only_the_images_own_variables():
    given = spec(["OWN=a=b", "SERVICE_TOKEN", "*"])
    assert (given["env_host"], given["httpproxy"], given["unsetenvall"]) == (False, False, True)
    assert given["env"].pop("PATH") and given["env"] == {"OWN": "a=b"}
    assert spec(["PATH=/own"])["env"] == {"PATH": "/own"}


def test_podman_gets_each_bind_as_it_was_planned():
    name = "/a,source=/etc,ro=false"
    found = mounts(Mounts=[bind("/from", name), bind("/from", "/b", True)])
    assert (found[name]["source"], found[name]["options"][:2]) == ("/from", ["bind", "ro"])
    assert found["/b"]["options"][:2] == ["rbind", "rw"]


def test_podman_copies_nothing_into_a_hidden_folder():
    assert {"ro", "notmpcopyup"} <= set(mounts(Tmpfs={"/hidden": "ro,mode=0"})["/hidden"]["options"])


def test_podmans_own_mounts_are_covered():
    found = mounts(Mounts=[bind("/from", "/tmp", True)])
    read_only = {path for path, mount in found.items() if "ro" in mount["options"]}
    assert read_only == {"/run", "/run/secrets", "/var/tmp"}


def test_podman_gets_every_setting_or_nothing_runs():
    limits = settings(Mock(info={"MemTotal": 8 << 30}), Limits(memory="1G", pids=10, cpus=0.25))
    given = spec(SecurityOpt=["no-new-privileges", "seccomp=/a=b.json"], **limits)
    assert (given["no_new_privileges"], given["seccomp_profile_path"]) == (True, "/a=b.json")
    assert given["resource_limits"] == {
        "memory": {"limit": 1 << 30, "swap": 1 << 30},
        "pids": {"limit": 12},
        "cpu": {"quota": 25_000, "period": 100_000},
    }
    for unknown in ({"Unknown": 1}, {"SecurityOpt": ["Unknown"]}):
        with pytest.raises(SandboxError, match="these settings: Unknown"):
            spec(**unknown)

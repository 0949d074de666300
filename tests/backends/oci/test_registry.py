import json
import os

import pytest
from support import oci
from support.env import ok
from support.image_sources import PASSWORD, USER, FakeEngine, LoopbackRegistry
from support.oci import Image, file

from sandbox.backends.oci import registry as module
from sandbox.policy.system_policy import CeilingError
from sandbox.policy.taint import Taint
from sandbox.util.errors import SandboxError

ONE, TWO = Image([file("version", "1")]), Image([file("version", "2")])


@pytest.fixture
def registry(env):
    FakeEngine(env)
    registry = LoopbackRegistry(env)
    registry.allow_plain_http()
    return registry


def test_a_tag_is_fetched_once_and_pull_refreshes_it(env, registry):
    name = registry.push("team/app", ONE.oci_files())
    assert oci.prepare(env, name).digest == ONE.digest
    registry.push("team/app", TWO.oci_files())
    assert oci.prepare(env, name).digest == oci.prepare(env, f"docker://{name}:latest").digest == ONE.digest
    assert ok(env.cli("images", "pull", name)).split() == [TWO.digest]
    assert env.cli("images", "pull", name).stderr == ""
    registry.stop()
    assert oci.prepare(env, name).digest == TWO.digest
    assert "connection refused" in env.cli("images", "pull", name).stderr


def test_a_registrys_index_is_followed_by_digest(env, registry):
    files = {}
    listed = [
        image.add_to(files, platform={"os": "linux", "architecture": architecture})
        for image, architecture in ((Image([], architecture="s390x"), "s390x"), (ONE, oci.ARCHITECTURE))
    ]
    index = oci.add_blob(files, {"schemaVersion": 2, "mediaType": oci.INDEX, "manifests": listed}, oci.INDEX)
    name = registry.push("app:1", oci.layout(files, index))
    assert oci.prepare(env, f"{name}@{index['digest']}").digest == ONE.digest
    with pytest.raises(SandboxError, match="it is for linux/s390x"):
        oci.prepare(env, f"{name}@{listed[0]['digest']}")
    with pytest.raises(SandboxError, match=r"skopeo failed: .*manifest unknown"):
        oci.prepare(env, f"{name}0")


def test_plain_http_and_a_login_are_explained(env):
    registry = LoopbackRegistry(env, needs_login=True)
    name = "docker://" + registry.push("app", ONE.oci_files())
    with pytest.raises(SandboxError, match="to allow plain HTTP") as refusal:
        oci.prepare(env, name)
    assert registry.allow_plain_http().read_text().strip() in str(refusal.value)
    with pytest.raises(SandboxError, match=f"log in: skopeo login {registry.host}"):
        oci.prepare(env, name)
    env.environ["XDG_RUNTIME_DIR"] = str(env.root)
    env.host(f"skopeo login -u {USER} -p {PASSWORD} {registry.host}")
    assert oci.prepare(env, name).digest == ONE.digest


def test_a_fetch_needs_no_runtime_folder(env, registry):
    name = registry.push("app", ONE.oci_files())
    assert oci.prepare(env, name, XDG_RUNTIME_DIR=str(env.root / "pushed/index.json")).digest == ONE.digest


def test_a_download_stops_at_the_limit(env, registry):
    files = Image([file("a")]).oci_files(compress=lambda layer: b"\x1f\x8b\x08" + os.urandom(2 << 20))
    with pytest.raises(SandboxError, match="larger than the limit of 1 MiB"):
        oci.prepare(env, registry.push("app", files), SANDBOX_IMAGE_LIMIT="1M")
    assert not oci.cached(env)


def test_the_system_policy_bounds_the_registry(env, registry, system_policy):
    first, second = registry.push("one", ONE.oci_files()), registry.push("two", TWO.oci_files())
    for bound in ('allow = ["example.com"]', f'deny = ["{registry.host}"]'):
        system_policy(f"network.{bound}")
        with pytest.raises(CeilingError, match=f"the image's registry: {registry.host} exceeds"):
            oci.prepare(env, first)
        with pytest.raises(CeilingError, match="must start with its registry"):
            module.Skopeo("team/app", Taint(), env.environ, is_pinned=False)
    system_policy(f"network.allow = {json.dumps([f'GET {registry.host}'])}")
    with pytest.raises(CeilingError, match=r"HTTPS_PROXY: 127\.0\.0\.1:1 exceeds"):
        oci.prepare(env, first, https_proxy="127.0.0.1:1")
    assert oci.prepare(env, first).digest == ONE.digest
    system_policy(f'image = "{second}"\nnetwork.allow = []')
    assert oci.prepare(env, second).digest == TWO.digest


def test_a_missing_skopeo_says_how_to_get_it(env, monkeypatch):
    monkeypatch.setattr(module, "find_program", lambda *_: None)
    with pytest.raises(SandboxError, match="needs skopeo: install it"):
        oci.prepare(env, "docker://127.0.0.1:1/app")

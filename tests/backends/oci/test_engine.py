import os
import subprocess

import pytest
from support import oci
from support.image_sources import FakeEngine
from support.oci import Image, file

from sandbox.util.errors import SandboxError

ONE, TWO = Image([file("version", "1")]), Image([file("version", "2")])


def test_an_image_comes_from_docker_and_follows_its_tag(env):
    tag = f"sandbox-test-oci:{os.urandom(4).hex()}"
    for version in "12":
        image = Image([file("a", tag)], [file("b")], [file(".wh.b"), file(version)], Env=["A=1"])
        image.load_into_docker(tag)
        env.cleanup.callback(subprocess.run, ["docker", "rmi", "-f", image.digest], capture_output=True)
        found = oci.prepare(env, tag)
        assert (found.digest, oci.names_in(found.root)) == (image.digest, [version, "a"])


@pytest.mark.parametrize(
    "ids", [(None, None), ("sha256:" + "1" * 64, "sha256:" + "2" * 64)], ids=["config", "index"]
)
def test_a_moved_tag_is_never_run_stale(env, ids):
    engine = FakeEngine(env)
    for image, id in zip((ONE, TWO), ids, strict=True):
        engine.tag("app", image, id)
        assert oci.prepare(env, "app").digest == image.digest
        engine.requests.clear()
        assert oci.prepare(env, "app").digest == image.digest and engine.requests == ["/images/app/json"]


def test_a_cached_image_needs_no_engine(env):
    engine = FakeEngine(env)
    engine.tag("app", ONE)
    engine.tag("alias", ONE)
    for name in ("app", "alias"):
        oci.prepare(env, name)
    assert engine.exports() == 1
    del engine.ids["app"]
    assert oci.prepare(env, "app").digest == ONE.digest
    engine.stop()
    assert oci.prepare(env, "alias:latest").digest == ONE.digest


def test_a_stopped_engine_does_not_send_a_name_to_a_registry(env):
    FakeEngine(env).stop()
    with pytest.raises(SandboxError, match=r"is not running .*\nto use no engine"):
        oci.prepare(env, "127.0.0.1:1/app")


def test_an_engine_that_fails_is_not_passed_over(env):
    engine = FakeEngine(env)
    engine.tag("app", ONE)
    oci.prepare(env, "app")
    engine.status = 500
    with pytest.raises(SandboxError, match=r"cannot ask the engine at .* for app: the engine answered: 500"):
        oci.prepare(env, "app")
    engine.status, engine.ids["app"] = 200, "../../x"
    with pytest.raises(SandboxError, match="its answer has no id"):
        oci.prepare(env, "app")
    with pytest.raises(SandboxError, match="DOCKER_HOST must be a unix:// socket"):
        oci.prepare(env, "app", DOCKER_HOST="tcp://127.0.0.1:1")


def test_an_export_that_breaks_off_leaves_nothing(env):
    engine = FakeEngine(env)
    engine.tag("app", ONE)
    engine.archives[ONE.digest] = engine.archives[ONE.digest][:1500]
    with pytest.raises(SandboxError, match="cannot use the image app: it is cut short"):
        oci.prepare(env, "app")
    assert not oci.cached(env)

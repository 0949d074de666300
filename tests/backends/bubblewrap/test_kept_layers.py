"""How a named sandbox's writable root is stored, and shared with its forks."""

import json
import os
import shutil

import pytest
from support import oci
from support.env import ok
from support.named import Named
from support.records import ROOT

from sandbox.backends.bubblewrap import kept_layers
from sandbox.backends.bubblewrap.kept_layers import KeptLayers
from sandbox.backends.idmap import IdMap
from sandbox.util.errors import SandboxError


def write_image(env, note):
    entries = [*oci.accounts(), oci.file("note", note)]
    return oci.Image(oci.programs("sh", "cat", "head"), entries).oci_archive(env.root / "image.tar")


@pytest.fixture
def box(env):
    env.flags = ["--backend", "bubblewrap", "--image", write_image(env, "first")]
    return Named(env).up("--writable-root", "--review")


def fork(box, name):
    copy = Named(box.env, name)
    ok(box.cli("fork", name))
    return copy


def large_files(env):
    return {
        path.stat().st_ino for top in ("root-layers", "named") for path in (env.state / top).rglob("large")
    }


def test_forks_share_one_copy_of_what_has_not_changed(env, box):
    ok(box.sh("head -c 1M /dev/urandom > /large"))
    fork(box, "a"), fork(box, "b")
    ok(box.sh("echo more > /small"))
    assert ok(fork(box, "c").sh("cat /small")) == "more\n"
    assert len(large_files(env)) == 2 and len(os.listdir(env.state / "root-layers")) == 2


def test_forks_of_a_stopped_sandbox_copy_nothing(env, box):
    ok(box.sh("head -c 1M /dev/urandom > /large"))
    before = large_files(env)
    ok(box.cli("stop"))
    ok(fork(fork(box, "a"), "b").sh("test -s /large"))
    assert large_files(env) == before


def test_a_kept_root_stays_on_its_image_and_with_its_user(env, box):
    ok(box.cli("stop"))
    write_image(env, "second")
    ok(env.cli("images", "prune"))
    assert ok(box.up().sh("cat /note")) == "first" and ok(env.sh("cat /note")) == "second"
    ok(box.cli("stop"))
    other = shutil.copy(env.root / "image.tar", env.root / "other.tar")
    assert "was changed on the image" in box.cli("up", "--image", other).stderr
    assert "was changed as root" in box.cli("up", "--user", "app").stderr
    assert "was changed on bubblewrap" in box.cli("up", "--backend", "docker").stderr


def test_a_fork_that_was_killed_loses_nothing(env, box):
    ok(box.sh("echo kept > /kept"))
    ok(box.cli("stop"))
    file = box.folder / "root/bubblewrap/root.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"layers": ["named"], "top": "named"}))
    (env.state / "root-layers").mkdir()
    assert ok(box.up().sh("cat /kept")) == "kept\n"
    ok(box.cli("stop"))
    shutil.rmtree(env.state / "root-layers/named")
    assert "is missing" in box.cli("up").stderr


def test_the_first_format_opens_and_a_damaged_one_keeps_every_layer(env):
    one, other = (env.state / f"named/{name}/root/bubblewrap" for name in ("one", "other"))
    for folder in (one, other, env.state / "root-layers/0123456789"):
        folder.mkdir(parents=True)
    shutil.copy(ROOT / "tests/samples/root-v1.json", one / "root.json")
    digest = KeptLayers(str(one)).digest_of("example")
    assert KeptLayers(str(one)).open("example", digest, IdMap(0, 0), "root") == ["0123456789"]
    (other / "root.json").write_text("{")
    KeptLayers(str(one)).remove()
    assert os.listdir(kept_layers.store_folder()) == ["0123456789"]
    with pytest.raises(SandboxError, match="rm --force other"):
        KeptLayers(str(other)).digest_of("example")
    KeptLayers(str(other)).remove()
    assert os.listdir(kept_layers.store_folder()) == []

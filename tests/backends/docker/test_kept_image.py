"""A named sandbox's root in the engine. tests/conformance/test_roots.py has stop, kill and fork."""

import json
import shutil
from pathlib import Path

import pytest
from support.engines import BASE, ROOT, api, on_engine
from support.env import SECRET, ok, put, wait_for
from support.named import Named, patch_owners

from sandbox import Policy, Sandbox, SandboxError
from sandbox.backends.docker.kept_image import REPOSITORY, KeptImage

SAMPLE = Path(__file__).parents[2] / "samples/docker-root-v1.json"


@pytest.fixture
def env(env):
    return on_engine(env)


def kept(box):
    return KeptImage.load(box.folder / "root/docker")


def image_of(box):
    return api().inspect_image(kept(box).image)


def image_ids():
    return {image["Id"].removeprefix("sha256:") for image in api().images(all=True)}


def test_the_stored_form_opens_and_a_damaged_or_newer_one_is_refused(tmp_path):
    assert KeptImage.load(tmp_path) is None
    shutil.copy(SAMPLE, tmp_path / "root.json")
    assert KeptImage.load(tmp_path).image == "sha256:" + "c9" * 32
    for text, word in (('{"v": 2}', "newer"), ('{"v": 1, "socket": 1}', "damaged"), ("[", "damaged")):
        put(tmp_path / "root.json", text)
        with pytest.raises(SandboxError, match=word):
            KeptImage.load(tmp_path)


@pytest.mark.slow
def test_idle_forks_share_one_image_with_no_variable_and_rm_leaves_none(env):
    box = Named(env).up(*ROOT, "--review", "--secret", "SERVICE_TOKEN@origin.test", "-e", f"GIVEN={SECRET}")
    placeholder = ok(box.sh("echo one > /opt/a; echo $SERVICE_TOKEN")).strip()
    first, second, third = (Named(env, name) for name in ("first", "second", "third"))
    ok(box.cli("fork", "first"))
    ok(box.cli("fork", "second"))
    ok(box.sh("echo two > /opt/a"))
    ok(box.cli("fork", "third"))
    assert image_of(first)["Id"] == image_of(second)["Id"] != image_of(third)["Id"]
    assert placeholder not in (config := json.dumps(image_of(first))) and SECRET not in config
    ok(third.cli("rm"))  # With it goes the image that a stop would have used.
    ok(box.cli("stop"))
    assert ok(box.up().sh("cat /opt/a")) == "two\n"
    everyone = (box, first, second)
    ids, keys = (
        {image_of(each)["Id"].removeprefix("sha256:") for each in everyone},
        [kept(e).key for e in everyone],
    )
    for each in everyone:
        ok(each.cli("rm"))
    assert not ids & image_ids() and api().inspect_image(BASE)
    names = [image["RepoTags"] for image in api().images()] + [c["Names"] for c in api().containers(all=True)]
    assert not any(key in str(names) for key in keys)


@pytest.mark.slow
def test_a_root_that_nobody_could_save_is_saved_at_the_next_start_or_its_loss_is_told(env):
    def crash(script):
        ok(box.sh(script))
        [watchdog] = [child for child in box.owner().children() if "sandbox-watchdog" in child.cmdline()]
        watchdog.kill()
        box.kill_owner()
        wait_for(lambda: not api().inspect_container(kept(box).container)["State"]["Running"])

    box = Named(env).up(*ROOT)
    crash("echo saved > /opt/a")
    box.up()
    crash("test -e /opt/a && echo lost > /opt/a")
    api().remove_container(kept(box).container, force=True)
    assert "are lost" in box.cli("up").stderr and ok(box.sh("cat /opt/a")) == "saved\n"


@pytest.mark.slow
def test_a_root_is_not_swapped_for_another_image_or_silently_for_a_fresh_one(env):
    box = Named(env).up(*ROOT)
    ok(box.sh("touch /opt/a"))
    ok(box.cli("stop"))
    assert f"made on --image {BASE}" in box.cli("up", "--image", "sandbox-test-python").stderr
    api().tag(BASE, REPOSITORY, kept(box).key)
    ok(box.up().sh("test -e /opt/a"))
    ok(box.cli("stop"))
    api().remove_image(f"{REPOSITORY}:{kept(box).key}")
    refusal = box.cli("up")
    assert refusal.returncode == 125 and "does not have the sandbox's root" in refusal.stderr


@pytest.mark.slow
def test_a_root_with_too_many_layers_is_flattened_and_keeps_the_images_variables(env, monkeypatch):
    patch_owners(monkeypatch, "from sandbox.backends.docker import kept_image; kept_image._MAX_LAYERS = 2")
    box, ids = Named(env), set()
    policy = Policy(backend="docker", image="sandbox-test-python", filesystem={"writable_root": True})
    for number in range(3):
        with Sandbox(policy, name=box.name) as running:
            result = running.run(["sh", "-c", f"echo {number} >> /opt/a; cat /opt/a; echo $PATH"], text=True)
        ids.add((image := image_of(box))["Id"].removeprefix("sha256:"))
    assert result.stdout.split()[:3] == ["0", "1", "2"] and "python" in result.stdout
    assert len(image["RootFS"]["Layers"]) == 2
    ok(box.cli("rm"))
    assert not ids & image_ids()

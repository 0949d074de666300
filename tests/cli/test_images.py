import json
import os
import time
from contextlib import ExitStack

import pytest
from support import oci
from support.env import ok
from support.image_sources import FakeEngine
from support.oci import Image, file
from support.records import cli

from sandbox.backends.oci import cache

ONE, TWO = Image([file("version", "1")]), Image([file("version", "2")])


def listed(*flags):
    rows = map(json.loads, ok(cli("images", "--json", *flags)).splitlines())
    return {row["digest"]: (row["state"], row["names"]) for row in rows}


def test_images_are_pulled_listed_and_removed(env):
    assert "no such images" in cli("images").stderr
    FakeEngine(env).tag("app", ONE)
    path = TWO.oci_archive(env.work / "two\x1b.tar")
    assert ok(env.cli("images", "pull", "app", "two\x1b.tar")).split() == [ONE.digest, TWO.digest]
    assert listed() == {ONE.digest: ("idle", ["app:latest"]), TWO.digest: ("idle", [path])}
    header, newest, oldest = ok(cli("images")).splitlines()
    assert header.split() == ["DIGEST", "STATE", "USED", "SIZE", "NAMES"] and newest.endswith(r"two\x1b.tar")
    assert oldest.startswith(ONE.digest[7:19]) and "4 KiB" in oldest
    assert list(listed("rm", "app", "--dry-run")) == [ONE.digest]
    assert "removed 2 images (8 KiB)" in cli("images", "rm", "app", TWO.digest[7:19]).stderr
    assert not oci.cached(env) and not list(env.state.glob("images/names/*"))


def test_prune_removes_images_that_no_name_leads_to_or_that_are_old(env):
    for image in (ONE, TWO):
        oci.prepare(env, name := image.oci_archive(env.work / "image.tar"))
    assert listed("--prune", "--dry-run") == {ONE.digest: ("unnamed", [])}
    ok(cli("images", "prune", "--older-than", "1d"))
    assert oci.cached(env) == {TWO.digest}
    stored, long_ago = env.state / f"images/{TWO.digest[7:]}/image.json", (time.time() - 200_000,) * 2
    os.utime(stored, long_ago)
    assert list(listed("prune", "--older-than", "1d", "--dry-run")) == [TWO.digest]
    oci.prepare(env, name)
    assert listed("prune", "--older-than", "1d", "--dry-run") == {}
    os.unlink(name)
    ok(cli("images", "prune"))
    assert not oci.cached(env)


@pytest.mark.parametrize("is_cached", [False, True])
def test_an_image_stays_while_a_run_uses_it(env, is_cached):
    name = ONE.oci_archive(env.root / "image.tar")
    if is_cached:
        oci.prepare(env, name)
    with ExitStack() as run:
        oci.prepare(env, name, cleanup=run)
        assert listed() == {ONE.digest: ("in use", [name])}
        ok(cli("images", "prune", "--older-than", "0s"))
        refused = cli("images", "rm", name)
        assert refused.returncode == 125 and "a run is using it" in refused.stderr and oci.cached(env)
    ok(cli("images", "rm", name))


def test_an_image_stays_while_a_named_sandbox_has_changes_to_it(env):
    (holder := env.root / "holder").mkdir()
    for image in (ONE, TWO):
        cache.keep(oci.prepare(env, image.oci_archive(env.root / "image.tar")).digest, str(holder))
    ok(cli("images", "prune", "--older-than", "0s"))
    assert [(digest, state) for digest, (state, _) in listed().items()] == [(TWO.digest, "kept")]
    assert "a named sandbox has changes to it" in cli("images", "rm", TWO.digest).stderr
    holder.rmdir()
    ok(cli("images", "rm", TWO.digest))
    assert not list(env.state.glob("images/holders/*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("list", "list is not one of"),
        ("rm", "rm needs the name"),
        ("rm app", "app is not in the cache"),
        ("rm ../../x", "is not in the cache"),
        ("rm app --prune", "choose one of"),
        ("prune app", "prune takes no image"),
        ("--older-than 1d", "needs prune"),
        ("prune --older-than soon", "--older-than"),
        ("pull a.tar --dry-run", "--dry-run needs"),
        ("pull A!", "is not the name of an image"),
    ],
)
def test_a_mistaken_images_command_is_explained(env, arguments, message):
    result = cli("images", *arguments.split())
    assert result.returncode == 125 and message in result.stderr

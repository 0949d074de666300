import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import oci
from support.env import ok, put, sandbox_writing
from support.image_sources import FakeEngine, LoopbackRegistry
from support.oci import Image, file
from support.records import ROOT

from sandbox.policy.system_policy import CeilingError
from sandbox.util.errors import PolicyError, SandboxError

ONE, TWO = Image([file("version", "1")]), Image([file("version", "2")])


@pytest.mark.parametrize("source", ["archive", "layout", "engine", "registry"])
def test_an_image_from_each_source_runs(env, source):
    image = Image(oci.programs("sh", "cat"), [file("version", source)], Env=["GREETING=hello"])
    engine = FakeEngine(env)
    engine.tag(name := "app", image)
    if source == "registry":
        (registry := LoopbackRegistry(env)).allow_plain_http()
        name = registry.push("app", image.oci_files())
    elif source != "engine":
        name = image.docker_archive("image.tar") if source == "archive" else image.oci_folder("./layout")
    assert ok(env.sh("echo $GREETING; cat /version", ["--backend", "bubblewrap", "--image", name])) == (
        f"hello\n{source}"
    )


def test_a_rewritten_archive_is_read_again(env):
    name = ONE.docker_archive(env.work / "image.tar")
    times = os.stat(name)
    assert oci.prepare(env, name).digest == ONE.digest
    TWO.docker_archive(name)
    os.utime(name, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert oci.prepare(env, name).digest == TWO.digest
    folders = [oci.prepare(env, image.oci_folder(env.work / "layout")).digest for image in (ONE, TWO)]
    assert folders == [ONE.digest, TWO.digest]


def test_a_digest_needs_no_source(env):
    engine = FakeEngine(env)
    with pytest.raises(SandboxError, match="neither in the cache nor in an engine"):
        oci.prepare(env, ONE.digest)
    oci.prepare(env, name := ONE.oci_archive(env.root / "image.tar"))
    os.unlink(name)
    engine.requests.clear()
    assert oci.prepare(env, ONE.digest).digest == oci.prepare(env, ONE.digest[7:19], "5").digest == ONE.digest
    assert engine.requests == []


def test_neither_a_file_nor_its_tags_take_over_a_name(env):
    engine = FakeEngine(env)
    engine.tag("app", ONE)
    TWO.oci_folder(env.work / "app")
    assert oci.prepare(env, "app").digest == ONE.digest
    oci.prepare(env, TWO.docker_archive(env.work / "hostile.tar", "app:latest"))
    engine.stop()
    assert oci.prepare(env, "app").digest == ONE.digest


def test_a_cached_start_loads_nothing_heavy(env):
    FakeEngine(env).tag("app", ONE)
    names = ["app", TWO.oci_archive(env.root / "image.tar")]
    ok(env.cli("images", "pull", *names))
    source = f"""
import contextlib, os, sys
from sandbox.backends.oci import cache
for name in {names}:
    cache.prepare(name, None, cache.Taint(), os.environ, os.getcwd(), contextlib.ExitStack(), None)
print(*sys.modules)"""
    loaded = ok(
        subprocess.run([sys.executable, "-c", source], env=env.environ, capture_output=True, text=True)
    )
    assert not {"docker", "tarfile", "rich", "http.client", "sandbox.backends.oci.fetch"} & set(
        loaded.split()
    )


def test_a_planted_symlink_does_not_lead_to_a_private_image(env):
    private = ONE.oci_archive(env.root / "private.tar")
    os.symlink(private, env.work / "image.tar")
    with pytest.raises(PolicyError, match="a symlink that a sandbox could have made"):
        oci.prepare(env, "image.tar")
    os.symlink(private, env.home / "image.tar")
    assert oci.prepare(env, "~/image.tar").digest == ONE.digest


def test_the_system_policy_bounds_where_an_archive_is_read(env, system_policy):
    system_policy(f'filesystem.read = ["{env.root}/shared"]')
    with pytest.raises(CeilingError, match="exceeds the system policy"):
        oci.prepare(env, ONE.oci_archive(env.root / "private.tar"))
    for name in (ONE.oci_folder(env.root / "shared/image"), ONE.oci_archive("image.tar")):
        assert oci.prepare(env, name).digest == ONE.digest


def test_the_system_policys_image_cannot_be_replaced_by_the_users_files(env, system_policy):
    shared = ONE.oci_folder(env.root / "shared/image")
    for name, reason in (
        (ONE.oci_archive("image.tar"), "must have an absolute path"),
        (ONE.oci_archive(env.work / "image.tar"), "where a sandbox could have written it"),
    ):
        system_policy(f'image = "{name}"')
        with pytest.raises(CeilingError, match=reason):
            oci.prepare(env, name)
    system_policy(f'image = "{shared}"\nfilesystem.read = []')
    assert oci.prepare(env, shared).digest == ONE.digest
    with sandbox_writing(env.root / "shared"), pytest.raises(CeilingError, match="a sandbox could have"):
        oci.prepare(env, shared)


def test_other_users_cannot_enter_the_image_cache(env):
    (env.state / "images").mkdir(0o755, parents=True)
    assert oci.unpacked(env, [oci.folder("tmp", 0o1777)]).is_relative_to(env.state / "images")
    assert (env.state / "images").stat().st_mode & 0o777 == 0o700


def test_an_image_cache_of_the_first_format_opens(env):
    shutil.copytree(ROOT / "tests/samples/images-v1", env.state / "images")
    [row] = map(json.loads, ok(env.cli("images", "--json")).splitlines())
    assert (row["names"], row["holders"]) == (["docker://example.com/app:latest"], ["/"])
    Path(row["path"], "single/root").mkdir(parents=True, exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sandbox.backends.oci.cache.roots_map", lambda *_: oci.image_cache.IdMap(0, 0))
        image = oci.prepare(env, "docker://example.com/app", "app")
    assert (image.variables, image.user, image.workdir, image.home) == (
        {"A": "1"},
        "app",
        "/app",
        "/home/app",
    )


def test_a_damaged_or_newer_entry_says_what_to_do(env):
    oci.prepare(env, name := ONE.oci_archive(env.root / "image.tar"))
    stored = env.state / f"images/{ONE.digest[7:]}/image.json"
    for text, cure in (('{"v": 2}', "upgrade to use it"), ("[", f"sandbox images rm {ONE.digest}")):
        put(stored, text)
        with pytest.raises(SandboxError, match=cure):
            oci.prepare(env, name)
    ok(env.cli("images", "rm", ONE.digest))
    assert oci.prepare(env, name).digest == ONE.digest

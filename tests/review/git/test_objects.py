import hashlib
import os
import zlib
from pathlib import Path

from review.helpers import copy_layer, flags
from support.trees import snapshot

from sandbox import Changes

FORGED = "this git object is not what its name says"


def loose(content):
    """The path and the bytes of a blob as a loose object."""
    raw = b"blob %d\0%b" % (len(content), content)
    name = hashlib.sha1(raw).hexdigest()
    return f".git/objects/{name[:2]}/{name[2:]}", zlib.compress(raw)


def lfs(content):
    name = hashlib.sha256(content).hexdigest()
    return f".git/lfs/objects/{name[:2]}/{name[2:4]}/{name}"


def pack(env, content):
    """The bytes of a pack with one blob, and of its index."""
    script = f"""git init -q --bare ../scratch; cd ../scratch
        echo {content} | git hash-object -w --stdin | git pack-objects -q p"""
    name = env.host(script).strip()
    return [(env.home / f"scratch/p-{name}.{suffix}").read_bytes() for suffix in ("pack", "idx")]


def hold(env, files, script="true"):
    with copy_layer(env.work, "abc") as layer:
        env.host(f"cd {layer}; {script}")
        for path, content in files.items():
            (layer / path).parent.mkdir(parents=True, exist_ok=True)
            (layer / path).unlink(missing_ok=True)
            (layer / path).write_bytes(content)
    return Changes("abc")


def test_a_forged_git_object_is_never_applied(env):
    env.repo()
    (data, index), (other_data, _), stem = pack(env, "good"), pack(env, "evil"), ".git/objects/pack/pack-"
    genuine = dict([loose(b"good")]) | {lfs(b"good"): b"good", f"{stem}0.pack": data, f"{stem}0.idx": index}
    forged = {
        loose(b"swapped")[0]: loose(b"evil")[1],
        loose(b"padded")[0]: loose(b"padded")[1] + b"evil",
        loose(b"truncated")[0]: loose(b"truncated")[1][:-2],
        loose(b"not zlib")[0]: b"evil",
        lfs(b"swapped"): b"evil",
        f"{stem}1.pack": other_data,
        f"{stem}1.idx": index,
        f"{stem}2.pack": data,
        f"{stem}3.idx": index,
    }
    stage = "git update-index --add --cacheinfo 100644,$(printf '{}' | git hash-object --stdin),{}; "
    changes = hold(env, genuine | forged, stage.format("good", "b") + stage.format("good\\n", "c"))
    assert flags(changes) == dict.fromkeys(forged, FORGED)
    changes.apply(*forged, ".git", flagged=True)
    assert [path for path in genuine | forged if os.path.exists(path)] == list(genuine)


def test_an_object_that_the_host_has_is_never_replaced(env):
    env.repo()
    path, content = loose(b"one\n")
    before = snapshot(env.work, skip=())
    uncompressed = zlib.compress(zlib.decompress(content), 0)
    assert uncompressed != Path(path).read_bytes()
    assert not hold(env, {path: uncompressed}).apply().held_back
    assert snapshot(env.work, skip=()) == before


def test_an_object_that_the_host_has_gained_since_is_not_replaced_either(env):
    env.repo()
    path, content = loose(b"two\n")
    stage = "git update-index --add --cacheinfo 100644,$(echo two | git hash-object --stdin),b"
    changes = hold(env, {path: zlib.compress(zlib.decompress(content), 0)}, stage)
    env.host("echo two | git hash-object -w --stdin")
    own = Path(path).read_bytes()
    assert not changes.apply().held_back and Path(path).read_bytes() == own

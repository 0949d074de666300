import pytest
from support import oci
from support.env import put
from support.oci import Image, file

from sandbox.backends import sockets
from sandbox.backends.oci import engine
from sandbox.util.errors import SandboxError

ONE, TWO = Image([file("version", "1")]), Image([file("version", "2")])
# It answers as Podman 4.3 does. The list of images is just the id of `app`.
PODMAN = """#!/bin/sh
cd "$HOME"; echo "$1" >> calls
case "$1 $5" in
info*) echo "$HOME/images.json" ;;
"image app") cat images.json ;;
image*) echo "Error: inspecting object: $5: image not known" >&2; exit 125 ;;
save*) cat "$3.tar" 2>/dev/null || { echo "Error: layer not known" >&2; exit 125; } ;;
esac
"""


@pytest.fixture
def tag(env, monkeypatch):
    program = put(env.root / "podman", PODMAN, 0o755)
    env.environ.pop("DOCKER_HOST", None)
    monkeypatch.setattr(sockets, "_usual_sockets", lambda environ: iter(()))
    monkeypatch.setattr(engine, "find_program", lambda *_: str(program))

    def tag(image):
        put(env.home / "images.json", image.digest[7:])
        return image.docker_archive(env.home / f"{image.digest}.tar")

    return tag


def test_podmans_program_is_asked_again_only_when_its_images_change(env, tag):
    for image in (ONE, TWO):
        tag(image)
        assert [oci.prepare(env, "app").digest for _ in range(3)] == [image.digest] * 3
    assert (env.home / "calls").read_text().split() == ["info", "image", "save", "image", "save"]
    with pytest.raises(SandboxError, match="neither in the cache nor in an engine"):
        oci.prepare(env, "sha256:" + "0" * 64)


def test_podmans_own_error_is_shown(env, tag):
    (env.home / tag(ONE)).unlink()
    with pytest.raises(SandboxError, match="podman failed: Error: layer not known"):
        oci.prepare(env, "app")

"""Builds small OCI images, and writes them in each format that `--image` takes.

image = Image(programs("sh", "cat"), [file("etc/motd", "hello")], Env=["A=1"])
env.sh("cat /etc/motd", ["--backend", "bubblewrap", "--image", image.oci_archive(env.root / "image.tar")])
"""

import gzip
import hashlib
import json
import os
import re
import shutil
import subprocess
import tarfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from sandbox.backends.oci import cache as image_cache
from sandbox.policy.audit_table import Audit
from sandbox.policy.taint import Taint

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
MTIME = 1_600_000_000
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"


def entry(name, type, content=b"", **attributes):
    """`attributes` are those of a TarInfo, such as mode, uid, gid and mtime."""
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mtime = type, len(content), MTIME
    for key, value in attributes.items():
        setattr(info, key, value)
    return info, content


def file(name, content="", mode=0o644, **attributes):
    content = content.encode() if isinstance(content, str) else content
    return entry(name, tarfile.REGTYPE, content, mode=mode, **attributes)


def folder(name, mode=0o755, **attributes):
    return entry(name, tarfile.DIRTYPE, mode=mode, **attributes)


def symlink(name, target, **attributes):
    return entry(name, tarfile.SYMTYPE, linkname=str(target), **attributes)


def hard_link(name, target):
    return entry(name, tarfile.LNKTYPE, linkname=str(target))


def accounts():
    """Entries for root, and for the user `app` (1000, in group 1001) with a private home."""
    return [
        file("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\n"),
        file("etc/group", "root:x:0:\napp:x:1001:\nstaff:x:50:app\n"),
        folder("root", 0o700),
        folder("home/app", 0o700, uid=1000, gid=1001),
    ]


@cache
def programs(*names):
    """A layer with these programs of the host in /bin, and their libraries."""
    paths = {f"bin/{name}": shutil.which(name) for name in names}
    listed = subprocess.run(["ldd", *paths.values()], capture_output=True, text=True).stdout
    paths |= {path[1:]: path for path in re.findall(r"(/\S+) \(0x", listed)}
    return tar([file(name, Path(path).read_bytes(), 0o755) for name, path in paths.items()])


def tar(entries):
    """Unlike tarfile, this writes whatever it is given."""
    blocks = (
        info.tobuf(tarfile.PAX_FORMAT) + content + bytes(-len(content) % 512) for info, content in entries
    )
    return b"".join(blocks) + bytes(1024)


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def write_tar(path, files):
    Path(path).write_bytes(tar(file(name, content) for name, content in files.items()))
    return str(path)


def write_folder(path, files):
    for name, content in files.items():
        Path(path, name).parent.mkdir(parents=True, exist_ok=True)
        Path(path, name).write_bytes(content)
    return str(path)


def add_blob(files, content, media_type, **more):
    """Returns its descriptor."""
    content = content if isinstance(content, bytes) else json.dumps(content).encode()
    files[f"blobs/sha256/{digest(content)[7:]}"] = content
    return {"mediaType": media_type, "digest": digest(content), "size": len(content), **more}


def layout(files, *descriptors):
    index = json.dumps({"schemaVersion": 2, "manifests": descriptors}).encode()
    return files | {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}', "index.json": index}


def prepare(env, name, account=None, cleanup=None, **variables):
    """As a run would. The image stays locked only if `cleanup` is given."""
    with ExitStack() as own:
        taint, environ = Taint([str(env.work)]), env.environ | variables
        return image_cache.prepare(
            str(name), account, taint, environ, str(env.work), cleanup or own, Audit()
        )[0]


def unpacked(env, *layers, **options):
    """The root folder of an image with these layers."""
    return Path(prepare(env, Image(*layers).oci_archive(env.root / "image.tar"), **options).root)


def names_in(root):
    return sorted(str(path.relative_to(root)) for path in Path(root).rglob("*"))


def cached(env):
    """The digests in the cache, after a check that no work in progress is left."""
    assert list(env.state.glob("images/drafts/*")) == []
    return {f"sha256:{path.name}" for path in env.state.glob("images/*") if len(path.name) == 64}


class Image:
    """Each layer is a list of entries, or a tar file's bytes. `settings` are the config's: Env, User, WorkingDir."""

    def __init__(self, *layers, architecture=ARCHITECTURE, **settings):
        self.layers = [layer if isinstance(layer, bytes) else tar(layer) for layer in layers]
        rootfs = {"type": "layers", "diff_ids": list(map(digest, self.layers))}
        config = {"architecture": architecture, "os": "linux", "config": settings, "rootfs": rootfs}
        self.config = json.dumps(config).encode()

    @property
    def digest(self):
        return digest(self.config)

    def add_to(self, files, compress=lambda layer: gzip.compress(layer, 1, mtime=0), **more):
        """Add the blobs, and return the manifest's descriptor."""
        manifest = {
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": add_blob(files, self.config, "application/vnd.oci.image.config.v1+json"),
            "layers": [
                add_blob(files, compress(layer), "application/vnd.oci.image.layer.v1.tar+gzip")
                for layer in self.layers
            ],
        }
        return add_blob(files, manifest, MANIFEST, **more)

    def oci_files(self, **options):
        files = {}
        descriptor = self.add_to(files, **options)
        return layout(files, descriptor)

    def docker_files(self, *tags):
        """As `docker save` wrote them before Docker 25."""
        files = {f"{number}/layer.tar": layer for number, layer in enumerate(self.layers)}
        manifest = {"Config": f"{self.digest[7:]}.json", "RepoTags": tags, "Layers": list(files)}
        return files | {manifest["Config"]: self.config, "manifest.json": json.dumps([manifest]).encode()}

    def oci_archive(self, path):
        """This and the next two return a name for --image."""
        return write_tar(path, self.oci_files())

    def oci_folder(self, path):
        return write_folder(path, self.oci_files())

    def docker_archive(self, path, *tags):
        return write_tar(path, self.docker_files(*tags))

    def load_into_docker(self, tag):
        archive = tar(file(name, content) for name, content in self.docker_files(tag).items())
        subprocess.run(["docker", "load", "--quiet"], input=archive, check=True, capture_output=True)
        return tag

"""A git server with LFS, and a package mirror with a few tiny packages for each ecosystem."""

import base64
import hashlib
import io
import json
import subprocess
import tarfile
import zipfile

from support.env import SECRET, put
from support.origins import Origin

MIRROR, GIT = "https://mirror.example.com", "https://git.example.com:8443"
PLAIN_MIRROR = "http://localhost:8080"  # For the JVM, which would need a trust store of its own.


class _EveryPath:
    """An `Origin`'s routes, all of which lead to one function."""

    def __init__(self, serve):
        self.serve = serve

    def __contains__(self, _):
        return True

    def __getitem__(self, _):
        return self.serve


def start(env, remotes, packages):
    """Serve the bare repositories in `remotes`, and the files in `packages`. This needs a network of its own."""
    git = Origin(env, "git.example.com", port=8443)
    git.routes = _EveryPath(lambda request: _git(request, remotes))
    mirrors = [Origin(env, "mirror.example.com", port=443), Origin(env, "localhost", tls=False, port=8080)]
    for mirror in mirrors:
        mirror.routes = _EveryPath(lambda request: _mirror(request, packages))
    return [git, *mirrors]


def carries_secret(headers):
    value = headers.get("authorization", "")
    return SECRET in (base64.b64decode(value[6:]).decode() if value.startswith("Basic ") else value)


def _refused(request):
    """Whatever has `private` in its path needs the token."""
    refused = "private" in request.path and not carries_secret(request.seen["headers"])
    if refused:
        request.reply(b"", 401, {"WWW-Authenticate": 'Basic realm="private"'})
    return refused


def _git(request, remotes):
    path, _, query = request.path.partition("?")
    if _refused(request):
        return None
    if "/lfs/" in path:
        return _lfs(request, path, remotes / "lfs")
    variables = {
        "PATH": "/usr/bin:/bin",
        "GIT_PROJECT_ROOT": str(remotes),
        "GIT_HTTP_EXPORT_ALL": "1",
        "GIT_PROTOCOL": request.headers.get("Git-Protocol", ""),
        "HTTP_CONTENT_ENCODING": request.headers.get("Content-Encoding", ""),
        "CONTENT_TYPE": request.headers.get("Content-Type", ""),
        "REQUEST_METHOD": request.command,
        "PATH_INFO": path,
        "QUERY_STRING": query,
        "REMOTE_USER": "test",
    }
    output = subprocess.run(["git", "http-backend"], input=request.body, env=variables, capture_output=True)
    head, _, body = output.stdout.partition(b"\r\n\r\n")
    headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
    headers.pop("Content-Length", None)
    return request.reply(body, int(headers.pop("Status", "200")[:3]), headers)


def _lfs(request, path, store):
    name, kind = path.rpartition("/")[2], {"Content-Type": "application/vnd.git-lfs+json"}
    if name == "verify":
        return request.reply(b'{"ours": [], "theirs": []}', headers=kind)
    if name == "batch":
        batch = json.loads(request.body)
        objects = [
            each | {"actions": {batch["operation"]: {"href": f"{GIT}/lfs/{each['oid']}"}}}
            for each in batch["objects"]
        ]
        return request.reply(json.dumps({"objects": objects}).encode(), headers=kind)
    if request.command == "PUT":
        _write(store / name, request.body)
        return request.reply(b"")
    return request.reply((store / name).read_bytes())


def _mirror(request, packages):
    if _refused(request):
        return None
    path = request.path.partition("?")[0].replace("%2f", "/").replace("%2F", "/")
    file = packages / path.removeprefix("/private/").lstrip("/")
    file = file / "index.html" if file.is_dir() else file
    if not file.is_file():
        return request.reply(b"", 404)
    kind = {".html": "text/html", ".json": "application/json"}.get(file.suffix, "application/octet-stream")
    # As on a real mirror, a package never changes, so a client with a warm cache need not ask again.
    headers = {"Content-Type": kind, "Cache-Control": "max-age=86400, public"}
    return request.reply(file.read_bytes(), headers=headers)


def _write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return data


def _zip(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def _tar(files, compression="gz"):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(text), 0o755 if text.startswith("#!") else 0o644
            archive.addfile(member, io.BytesIO(text.encode()))
    return data.getvalue()


def _python(packages):
    for index, name, needs in [
        ("pypi", "words", ""),
        ("pypi", "greet", "words"),
        ("private-pypi", "words", ""),
    ]:
        info, wheel = f"{name}-1.0.dist-info", f"{name}-1.0-py3-none-any.whl"
        files = {
            f"{name}.py": f"def main():\n    print('hello from {name}')\n",
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n"
            + (needs and f"Requires-Dist: {needs}\n"),
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
        }
        files[f"{info}/RECORD"] = "".join(f"{each},,\n" for each in [*files, f"{info}/RECORD"])
        digest = hashlib.sha256(_write(packages / index / "files" / wheel, _zip(files))).hexdigest()
        link = f'<!DOCTYPE html><a href="../../files/{wheel}#sha256={digest}">{wheel}</a>'
        put(packages / index / "simple" / name / "index.html", link)

    about = {"name": "greet", "version": "1.0", "build": "0", "build_number": 0, "depends": []}
    about |= {"noarch": "generic", "subdir": "noarch"}
    files = {"info/index.json": json.dumps(about), "info/files": "bin/greet\n"}
    files["bin/greet"] = "#!/bin/sh\necho hello from greet\n"
    data = _write(packages / "conda/team/noarch/greet-1.0-0.tar.bz2", _tar(files, "bz2"))
    about |= {
        "size": len(data),
        "sha256": hashlib.sha256(data).hexdigest(),
        "md5": hashlib.md5(data).hexdigest(),
    }
    put(
        packages / "conda/team/noarch/repodata.json", json.dumps({"packages": {"greet-1.0-0.tar.bz2": about}})
    )


def _node(packages):
    for registry, name, more in [
        ("npm", "words", {}),
        ("npm", "greet", {"dependencies": {"words": "^1.0.0"}, "bin": {"greet": "cli.js"}}),
        ("npm", "noisy", {"scripts": {"postinstall": "touch script-ran"}}),
        ("corp-npm", "@corp/tools", {}),
        ("private-npm", "words", {}),
    ]:
        manifest, tarball = {"name": name, "version": "1.0.0", **more}, f"{name.rpartition('/')[2]}-1.0.0.tgz"
        files = {
            "package/package.json": json.dumps(manifest),
            "package/index.js": f"module.exports = 'hello from {name}'\n",
            "package/cli.js": "#!/usr/bin/env node\nconsole.log(require('./index.js'))\n",
        }
        data = _write(packages / registry / name / "-" / tarball, _tar(files))
        manifest["dist"] = {
            "tarball": f"{MIRROR}/{registry}/{name}/-/{tarball}",
            "integrity": "sha512-" + base64.b64encode(hashlib.sha512(data).digest()).decode(),
        }
        listing = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": manifest}}
        listing["time"] = {"1.0.0": "2020-01-01T00:00:00Z"}
        put(packages / registry / name / "index.html", json.dumps(listing))


def _rust(packages):
    files = {
        "greet-1.0.0/Cargo.toml": '[package]\nname = "greet"\nversion = "1.0.0"\nedition = "2021"\n',
        "greet-1.0.0/src/lib.rs": 'pub const HELLO: &str = "hello from greet";\n',
    }
    data = _write(packages / "cargo/files/greet/1.0.0/download", _tar(files))
    entry = {"name": "greet", "vers": "1.0.0", "deps": [], "features": {}, "yanked": False}
    put(packages / "cargo/gr/ee/greet", json.dumps(entry | {"cksum": hashlib.sha256(data).hexdigest()}))
    put(packages / "cargo/config.json", json.dumps({"dl": f"{MIRROR}/cargo/files"}))


def _go(packages):
    folder, module = packages / "go/example.com/greet/@v", "module example.com/greet\n\ngo 1.19\n"
    put(folder / "list", "v1.0.0\n")
    put(folder / "v1.0.0.info", '{"Version": "v1.0.0", "Time": "2020-01-01T00:00:00Z"}')
    put(folder / "v1.0.0.mod", module)
    files = {"go.mod": module, "greet.go": 'package greet\n\nconst Hello = "hello from greet"\n'}
    _write(folder / "v1.0.0.zip", _zip({f"example.com/greet@v1.0.0/{name}": files[name] for name in files}))


def _java(packages):
    def pom(name, more):
        coordinates = f"<groupId>com.example</groupId><artifactId>{name}</artifactId><version>1.0</version>"
        return f"<project><modelVersion>4.0.0</modelVersion>{coordinates}{more}</project>".encode()

    for name, data in {
        "parent/1.0/parent-1.0.pom": pom("parent", "<packaging>pom</packaging>"),
        "greet/1.0/greet-1.0.pom": pom("greet", ""),
        "greet/1.0/greet-1.0.jar": _zip({"greeting.txt": "hello from greet\n"}),
    }.items():
        _write(packages / "maven/com/example" / name, data)
        put(packages / f"maven/com/example/{name}.sha1", hashlib.sha1(data).hexdigest())


_GEM = """
require "rubygems/package"; require "zlib"
spec = Gem::Specification.new("greet", "1.0") { |s| s.summary = "x"; s.authors = ["x"]; s.files = ["lib/greet.rb"] }
Gem::Package.build(spec, true, false, "gems/greet-1.0.gem")
File.binwrite("quick/Marshal.4.8/greet-1.0.gemspec.rz", Zlib.deflate(Marshal.dump(spec)))
listed = [["greet", spec.version, "ruby"]]
{"specs" => listed, "latest_specs" => listed, "prerelease_specs" => []}.each do |name, specs|
  File.binwrite("#{name}.4.8.gz", Zlib.gzip(Marshal.dump(specs)))
end
"""


def _ruby(packages):
    put(packages / "gems/lib/greet.rb", "GREETING = 'hello from greet'\n")
    for folder in ("gems", "quick/Marshal.4.8"):
        (packages / "gems" / folder).mkdir(parents=True)
    variables = {"PATH": "/usr/bin:/bin", "HOME": str(packages)}
    subprocess.run(
        ["ruby", "-e", _GEM], cwd=packages / "gems", env=variables, check=True, capture_output=True
    )


def publish(packages):
    for ecosystem in (_python, _node, _rust, _go, _java, _ruby):
        ecosystem(packages)

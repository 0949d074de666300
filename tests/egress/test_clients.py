"""Real tools, unconfigured, against real servers."""

import base64
import getpass
import glob
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.env import SECRET, ok, put
from support.origins import Origin, daemon, free_port, network_events, origin_flags
from support.toolchains import with_tool

JAVA = """class Get { public static void main(String[] a) throws Exception {
    System.out.print(new String(new java.net.URL(a[0]).openStream().readAllBytes())); } }"""
GO = """package main
import ("io"; "net/http"; "os")
func main() {
    r, e := (&http.Client{Transport: &http.Transport{ForceAttemptHTTP2: true}}).Get(os.Args[1])
    if e != nil { panic(e) }
    io.Copy(os.Stdout, r.Body)
}"""
AIOHTTP = """import aiohttp, asyncio, sys
async def main():
    async with aiohttp.request("GET", sys.argv[1]) as r: print(await r.text(), end="")
asyncio.run(main())"""
FETCH = "fetch(process.argv[1]).then(r => r.text()).then(t => process.stdout.write(t))"


@pytest.mark.parametrize("client", ["node", "java", pytest.param("go", marks=pytest.mark.slow), "aiohttp"])
def test_a_client_that_ignores_proxy_variables_works_and_obeys_the_rules(env, client):
    origin, other, flags = Origin(env), Origin(env, "other.test"), []
    if client == "aiohttp":
        command, flags = f"{sys.executable} {put(env.work / 'get.py', AIOHTTP)}", ["--read", sys.prefix]
        flags += ["--read", sys.base_prefix, "--read", Path(find_spec("aiohttp").origin).parents[1]]
    else:
        with_tool(env, client)
        put(env.work / "Get.java", JAVA)
        put(env.work / "get.go", GO)
        go = "test -e get || CGO_ENABLED=0 go build get.go; ./get"
        command = {"node": f"node -e '{FETCH}'", "java": "java Get.java", "go": go}[client]
    result = env.sh(
        f"{command} {origin.url}; {command} {other.url}", [*origin.flags, *other.unlisted, *flags]
    )
    assert (result.stdout, other.connections) == ("hello", 0), result.stderr
    assert "--allow other.test" in result.stderr and network_events(env, verdict="allow", method="GET")


@pytest.fixture
def site(env):
    (env.root / "site").mkdir()
    return Origin(env, folder=env.root / "site")


@pytest.mark.parametrize(
    "install", ["python3 -m venv v && v/bin/pip install", "uv venv -q v && uv pip install -p v"]
)
def test_python_packages_install_and_the_hosts_cache_is_untouched(env, site, install):
    with_tool(env, install.split()[0])
    (folder := site.folder / "tiny").mkdir()
    with zipfile.ZipFile(folder / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "print('imported')")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr(
            "tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    script = f"{install} -q --index-url {site.url} tiny && v/bin/python -c 'import tiny'"
    assert ok(env.sh(script, site.flags)) == "imported\n"
    assert not (env.home / ".cache").exists()


def test_npm_installs(env, site):
    with_tool(env, "npm")
    with tarfile.open(site.folder / "tiny.tgz", "w:gz") as archive:
        for name, text in {
            "package.json": '{"name":"tiny","version":"1.0.0"}',
            "index.js": "console.log(7)",
        }.items():
            (entry := tarfile.TarInfo(f"package/{name}")).size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    version = {"name": "tiny", "version": "1.0.0", "dist": {"tarball": f"{site.url}/tiny.tgz"}}
    put(site.folder / "tiny", json.dumps({"name": "tiny", "versions": {"1.0.0": version}}))
    script = f"npm install -s --no-audit --registry {site.url} tiny && node -e 'require(\"tiny\")'"
    assert ok(env.sh(script, site.flags)) == "7\n"


def test_git_clones_with_a_secret_as_its_password(env, site):
    env.repo()
    env.host(f"git clone -q --bare . {site.folder}/r.git; git -C {site.folder}/r.git update-server-info")
    login = "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()

    def refs(handler):
        if handler.headers["Authorization"] != login:
            return handler.reply(b"", 401, {"WWW-Authenticate": 'Basic realm="git"'})
        return handler.reply((site.folder / "r.git/info/refs").read_bytes())

    site.routes["/r.git/info/refs"] = refs
    script = f'git clone -q "https://me:$SERVICE_TOKEN@{site.authority}/r.git" /tmp/r && cat /tmp/r/a.txt'
    assert ok(env.sh(script, [*site.flags, "--secret", f"SERVICE_TOKEN@{site.name}"])) == "one\n"


def test_git_clones_over_ssh(env):
    env.repo()
    port, keys = free_port(), env.root
    env.host(f"for name in {keys}/host key; do ssh-keygen -qt ed25519 -N '' -f $name; done")
    if os.getuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    settings = (
        f"AuthorizedKeysFile={env.work}/key.pub",
        "StrictModes=no",
        "PidFile=none",
        "LogLevel=QUIET",
    )
    options = [f"-o{setting}" for setting in (*settings, f"ListenAddress=127.0.0.1:{port}", "UsePAM=yes")]
    daemon(env, ["/usr/sbin/sshd", "-Df", "/dev/null", "-h", keys / "host", *options], port)
    url = f"ssh://{getpass.getuser()}@origin.test:{port}{env.work}"
    script = f"GIT_SSH_COMMAND='ssh -i key -oStrictHostKeyChecking=no' git clone -q {url} /tmp/r && cat /tmp/r/a.txt"
    assert ok(env.sh(script, origin_flags(env, port))) == "one\n"
    assert env.sh(script, [*origin_flags(env, port, allow=False), "--allow", "origin.test"]).returncode


def test_a_postgresql_client_connects(env):
    programs, data, port = max(glob.glob("/usr/lib/postgresql/*/bin")), env.root / "data", free_port()
    data.mkdir()
    user = {"user": "nobody", "cwd": "/"} if os.getuid() == 0 else {}
    if user:
        env.root.chmod(0o755)
        shutil.chown(data, "nobody")
    subprocess.run(
        [f"{programs}/initdb", "-NA", "trust", "-U", "me", data], capture_output=True, check=True, **user
    )
    daemon(env, [f"{programs}/postgres", "-D", data, "-h", "127.0.0.1", "-p", port, "-k", ""], port, **user)
    for host, flags in (
        ("origin.test", origin_flags(env, port)),
        ("localhost", ["--allow", f"localhost:{port}"]),
    ):
        command = (f"{programs}/psql", "-Atc", "select 6 * 7", f"postgresql://me@{host}:{port}/postgres")
        assert ok(env.run(*command, flags=flags)) == "42\n"

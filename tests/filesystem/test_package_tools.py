"""The real package managers get the same settings in a sandbox as outside."""

import json
import zipfile
from pathlib import Path

import pytest
from support.env import SECRET, ok, put
from support.origins import Origin
from support.package_settings import MIRROR, WITH_LOGIN, carried, files, maven, mirror_xml, text_of
from support.toolchains import with_tool

from sandbox import Policy, Sandbox

EXTRA_TOOLS = Path(__file__).parents[2] / ".tools/extra/bin"


def use(env, *tools):
    """Put real tools on PATH, with their calls home turned off."""
    env.environ |= {"npm_config_update_notifier": "false", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    for tool in tools:
        if (EXTRA_TOOLS / tool).exists():
            env.environ["PATH"] = f"{EXTRA_TOOLS.resolve()}:{env.environ['PATH']}"
        with_tool(env, tool)


# For each tool: its files, its variables, a question to it, and words that the answer must have.
QUESTIONS = {
    "npm": (
        {
            ".npmrc": f"; {SECRET}\nregistry = {MIRROR}/npm/ # {SECRET}\n@corp:registry='{MIRROR}/corp/'\n"
            f"ignore-scripts\nomit[]=dev\n//mirror.example.com/:_authToken={SECRET}\nsave-prefix=\n",
            "global": f"registry={MIRROR}/overridden/\nsave-exact=true\n_auth={SECRET}\n",
        },
        {
            "Npm_Config_Legacy_Peer_Deps": "true",
            "NPM_CONFIG_GLOBALCONFIG": "~/global",
            "NPM_CONFIG__AUTH": SECRET,
        },
        "npm config get registry @corp:registry ignore-scripts omit save-exact save-prefix legacy-peer-deps",
        f"{MIRROR}/npm/ {MIRROR}/corp/ ignore-scripts=true save-exact=true legacy-peer-deps=true",
    ),
    "pnpm": (
        {
            ".npmrc": f"registry={MIRROR}/npm/\n",
            "xdg/pnpm/rc": f"minimum-release-age=1440\n_authToken={SECRET}",
        },
        {"XDG_CONFIG_HOME": "~/xdg"},
        "pnpm config list | grep -e ^registry -e ^minimum-release-age",
        f"{MIRROR}/npm/ 1440",
    ),
    "yarn": (
        {
            ".yarnrc.yml": f"npmRegistryServer: {MIRROR}/npm\nenableScripts: false\nnpmAuthToken: {SECRET}\n"
            f"npmScopes:\n  corp:\n    npmRegistryServer: '{MIRROR}/corp'\n    npmAuthToken: {SECRET}\n",
            "project/package.json": "{}",
            "project/yarn.lock": "",
        },
        {"YARN_CHECKSUM_BEHAVIOR": "reset", "YARN_ENABLE_TELEMETRY": "0", "YARN_NPM_AUTH_IDENT": SECRET},
        "(yarn config get npmScopes --json; yarn config --json npmRegistryServer enableScripts checksumBehavior) "
        '| grep -oE \'https://mirror[^"]*|"effective":(false|"reset)\'',
        f"{MIRROR}/npm false {MIRROR}/corp reset",
    ),
    "pip": (
        {
            "etc/pip/pip.conf": f"[global]\nindex-url = {MIRROR}/overridden\nonly_binary = :all:\n",
            ".config/pip/pip.conf": f"# {SECRET}\n[global]\nindex_url: {MIRROR}/simple\n"
            f"[install]\nrequire-hashes = yes\nextra-index-url =\n  {MIRROR}/a\n  {MIRROR}/b\n",
        },
        {"XDG_CONFIG_DIRS": "~/etc", "PIP_NO_BINARY": "lxml", "PIP_PROXY": WITH_LOGIN},
        "pip config list | grep -v -e cert -e proxy -e overridden | sort",
        f"{MIRROR}/simple :all: require-hashes {MIRROR}/b lxml",
    ),
    "uv": (
        {
            "etc/uv/uv.toml": f"[[index]]\nname = 'a'\nurl = '{MIRROR}/machine'\n[pip]\nrequire-hashes = true\n",
            ".config/uv/uv.toml": f"exclude-newer = '2021-02-03T00:00:00Z' # {SECRET}\n"
            f"[[index]]\nname = 'b'\nurl = '{MIRROR}/user'\ndefault = true\n",
        },
        {"XDG_CONFIG_DIRS": "~/etc", "UV_PRERELEASE": "allow", "UV_INDEX_B_PASSWORD": SECRET},
        "uv pip install --show-settings a | grep -oE '\"https.*\"|2021-02-03|Require|Allow,|default: true'",
        f"{MIRROR}/machine {MIRROR}/user 2021-02-03 Require Allow",
    ),
    "go": (
        {"goenv": f"GOPROXY={MIRROR}/go,direct\nGOPRIVATE=example.com/Corp9x7Kq/*\nGOAUTH=echo {SECRET}\n"},
        {
            "GOENV": "~/goenv",
            "GOFLAGS": "-mod=mod -trimpath",
            "GONOSUMDB": "example.org",
            "GOOGLE_KEY": SECRET,
        },
        "go env GOPROXY GOPRIVATE GONOSUMDB GOFLAGS",
        f"{MIRROR}/go,direct Corp9x7Kq -trimpath example.org",
    ),
    "gem": (
        {".gemrc": f"---\n:sources:\n- {MIRROR}/gems/\ngem: --no-document\n:api_key: {SECRET}\n"},
        {},
        "gem sources; ruby -e 'puts Gem.configuration[:gem]'",
        f"{MIRROR}/gems/ --no-document",
    ),
    "bundle": (
        {
            ".bundle/config": f'---\nBUNDLE_MIRROR__HTTPS://EXAMPLE__ORG/: "{MIRROR}/gems"\n'
            f'BUNDLE_FROZEN: "true"\nBUNDLE_MIRROR__EXAMPLE__COM: "me:{SECRET}"\n'
        },
        {"BUNDLE_WITHOUT": "test", "BUNDLE_GEMS__EXAMPLE__COM": SECRET},
        "ruby -rbundler -e 's = Bundler.settings; puts s.mirror_for(\"https://example.org\"), s[:frozen], s[:without]'",
        f"{MIRROR}/gems true test",
    ),
    "conda": (
        {
            ".conda/condarc.d/a.yaml": f"channels: [lower]\nchannel_alias: {MIRROR}/conda\nsafety_checks: warn\n",
            ".condarc": f"channels:\n  - {MIRROR}/higher # {SECRET}\nsafety_checks: enabled\ndefault_channels: []\n"
            f"proxy_servers:\n  https: {WITH_LOGIN}\n",
        },
        {"CONDA_CHANNEL_PRIORITY": "strict"},
        "conda config --show channels channel_alias safety_checks channel_priority default_channels",
        f"{MIRROR}/higher lower {MIRROR}/conda enabled strict",
    ),
}


@pytest.mark.parametrize("tool", QUESTIONS)
def test_a_tool_gives_the_same_answer_as_outside_and_gets_no_credential(env, tool):
    contents, variables, question, words = QUESTIONS[tool]
    use(env, tool)
    files(env, contents)
    env.environ |= {name: value.replace("~", str(env.home)) for name, value in variables.items()}
    inside = env.sh(f"{question}; env >&2; find ~ -type f -size -9 -exec cat {{}} + >&2")
    assert ok(inside) == env.host(question)
    assert [word for word in words.split() if word not in inside.stdout] == []
    assert SECRET not in inside.stderr and "sandbox:" not in inside.stderr


@pytest.mark.parametrize("tool", QUESTIONS)
def test_a_file_as_windows_saves_it_gives_the_same_settings(env, tool):
    contents, variables, *_ = QUESTIONS[tool]
    env.environ |= {name: value.replace("~", str(env.home)) for name, value in variables.items()}
    files(env, contents)
    clean = carried(env)
    files(env, {name: "\ufeff\r\n" + text.replace("\n", "  \r\n\r\n") for name, text in contents.items()})
    assert carried(env).files == clean.files


def test_every_backend_and_the_library_get_the_settings(backend_env, monkeypatch):
    env = backend_env
    put(env.home / ".npmrc", f"registry={WITH_LOGIN}/\n")
    monkeypatch.setenv("PIP_INDEX_URL", f"{WITH_LOGIN}/simple")
    with Sandbox(Policy(**env.settings), env.work) as box:
        output = box.run(["sh", "-c", "cat ~/.npmrc; echo $PIP_INDEX_URL"]).stdout.decode()
    assert output.split() == [f"registry={MIRROR}/", f"{MIRROR}/simple"]


# Mirrors on the network.


@pytest.fixture
def index(env):
    """A Python index with the one package `corp`."""
    (folder := env.root / "index/simple/corp").mkdir(parents=True)
    with zipfile.ZipFile(folder / "corp-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("corp-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: corp\nVersion: 1\n")
        wheel.writestr("corp-1.dist-info/WHEEL", "Wheel-Version: 1.0\n")
    use(env, "pip")
    return Origin(env, folder=env.root / "index")


def test_a_mirror_is_blocked_until_a_rule_allows_it(env, index):
    put(env.home / ".pip/pip.conf", f"[global]\nindex-url = {index.url}/simple\nretries = 0\n")
    blocked = env.run("pip", "download", "corp", flags=index.unlisted)
    assert blocked.returncode and f"--allow {index.authority}" in blocked.stderr and not index.requests
    allowed = env.run("pip", "download", "corp", flags=index.flags)
    assert "Successfully downloaded corp" in ok(allowed) and "sandbox:" not in allowed.stderr


def test_an_extra_index_that_lost_its_token_is_named_even_when_the_install_succeeds(env, index):
    env.environ |= {
        "PIP_INDEX_URL": f"{index.url}/simple",
        "PIP_EXTRA_INDEX_URL": f"{index.url}/t/{SECRET}/a",
    }
    result = env.run("pip", "download", "corp", flags=index.flags)
    assert ok(result) and "credentials in $PIP_EXTRA_INDEX_URL" in result.stderr
    assert "-e PIP_EXTRA_INDEX_URL" in result.stderr and SECRET not in result.stderr + str(index.requests)
    assert env.run("true", flags=index.flags).stderr == ""
    assert not carried(env, "pip", network=index.network, env={"keep": ["PIP_EXTRA_INDEX_URL"]}).warnings


def test_a_token_that_names_a_variable_works_as_a_secret_and_is_explained_without_one(env):
    use(env, "npm")
    origin = Origin(env)

    def package(handler):
        is_known = handler.headers.get("Authorization") == f"Bearer {SECRET}"
        document = {
            "name": "corp",
            "dist-tags": {"latest": "1.2.3"},
            "versions": {"1.2.3": {"version": "1.2.3"}},
        }
        handler.reply(json.dumps(document if is_known else {}).encode(), 200 if is_known else 401)

    origin.routes["/corp"] = package
    put(env.home / ".npmrc", f"registry={origin.url}/\n//{origin.authority}/:_authToken=${{SERVICE_TOKEN}}\n")
    refused = env.run("npm", "view", "corp", "version", flags=origin.flags)
    assert f"--secret SERVICE_TOKEN@{origin.authority}\n" in refused.stderr
    flags = [*origin.flags, "--secret", f"SERVICE_TOKEN@{origin.authority}"]
    assert ok(env.run("npm", "view", "corp", "version", flags=flags)) == "1.2.3\n"


def test_a_tool_that_fails_on_standard_output_gets_its_hint_too(env):
    use(env, "pnpm")
    origin = Origin(env)
    origin.routes["/corp"] = lambda handler: handler.reply(b"{}", 401)
    npmrc = put(env.home / ".npmrc", f"registry={origin.url}/\n//{origin.authority}/:_authToken={SECRET}\n")
    assert f"--read {npmrc}" in env.run("pnpm", "add", "corp", flags=origin.flags).stderr


def test_cargo_follows_a_source_replacement_from_a_folder_above_the_workspace(env):
    use(env, "cargo")
    origin = Origin(env)
    origin.routes["/near/config.json"] = lambda handler: handler.reply(b'{"dl": "https://example.com"}')
    entry = {"name": "corp", "vers": "1.2.3", "deps": [], "cksum": "0" * 64, "features": {}}
    origin.routes["/near/co/rp/corp"] = lambda handler: handler.reply(json.dumps(entry).encode())
    env.work = env.home / "src/project"
    files(
        env,
        {
            ".cargo/config": f"source.crates-io.replace-with = 'm'\nsource.m.registry = 'sparse+{origin.url}/far/'\n"
            f"registry.token = '{SECRET}'\n",
            "src/.cargo/config.toml": f"[source.m]\nregistry = 'sparse+{origin.url}/near/'\n",
            "src/project/Cargo.toml": "package = {name = 'a', version = '1.0.0'}\ndependencies.corp = '1'\n",
            "src/project/src/lib.rs": "",
        },
    )
    output = ok(env.sh("cargo generate-lockfile && cat Cargo.lock ~/.cargo/config.toml", origin.flags))
    assert 'version = "1.2.3"' in output and SECRET not in output


def test_maven_asks_the_users_mirror_with_a_password_that_is_a_secret(env):
    use(env, "mvn")
    origin = Origin(env)
    origin.routes["/m/a/b/1/b-1.pom"] = lambda handler: handler.reply(
        b"", 401, {"WWW-Authenticate": 'Basic realm="a"'}
    )
    servers = (
        f"<server><id>other</id><username>{SECRET}</username><password>{SECRET}</password></server>"
        "<server><id>corp</id><username>me</username><password>${env.SERVICE_TOKEN}</password></server>"
    )
    put(
        env.home / ".m2/settings.xml",
        maven(f"<servers>{servers}</servers>{mirror_xml('corp', origin.url + '/m')}"),
    )
    assert "server" not in text_of(carried(env), ".m2/settings.xml")
    assert f"--read {env.home}/.m2/settings.xml" in str(carried(env, "mvn").hints)
    flags = [*origin.flags, "--secret", f"SERVICE_TOKEN@{origin.authority}"]
    assert SECRET not in env.sh("cat ~/.m2/settings.xml; mvn -B a:b:1:c", flags).stdout
    assert any("authorization" in request["headers"] for request in origin.requests)


def test_what_the_user_passes_or_grants_wins(env):
    npmrc = put(env.home / ".npmrc", f"registry={MIRROR}/file\n_authToken={SECRET}\n")
    env.environ |= {"NPM_CONFIG_TAG": "host", "PIP_INDEX_URL": WITH_LOGIN}
    flags = ["--read", npmrc, "-e", "npm_config_tag=flag", "-e", "PIP_INDEX_URL"]
    output = ok(env.sh("cat ~/.npmrc; echo $npm_config_tag$NPM_CONFIG_TAG $PIP_INDEX_URL", flags))
    assert output == f"{npmrc.read_text()}flag {WITH_LOGIN}\n"

import json
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from support.env import SECRET, ok, put, sandbox_writing
from support.origins import Origin
from support.toolchains import with_tool

from sandbox import Policy, Sandbox
from sandbox.filesystem import package_managers, settings_places
from sandbox.filesystem.plan import build_mount_plan

MIRROR = "https://mirror.example.com"
WITH_LOGIN = f"https://me:{SECRET}@mirror.example.com"
UNUSABLE = "unusable-settings.invalid"
EXTRA_TOOLS = Path(__file__).parents[2] / ".tools/extra/bin"


def use(env, *tools):
    """Put real tools on PATH, with their calls home turned off."""
    env.environ |= {"npm_config_update_notifier": "false", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    for tool in tools:
        if (EXTRA_TOOLS / tool).exists():
            env.environ["PATH"] = f"{EXTRA_TOOLS.resolve()}:{env.environ['PATH']}"
        with_tool(env, tool)


def files(env, contents):
    for name, text in contents.items():
        put(env.home / name, text)


def carried(env, /, *command, **tables):
    """The settings that a run would get. Nothing is started."""
    policy = Policy(**tables)
    plan = build_mount_plan(policy.filesystem, env.work, env.environ, policy, command)
    return package_managers.settings(plan.settings_source)


def text_of(settings, name):
    return settings.files.get(name, b"").decode()


def maven(body):
    return f'<settings xmlns="http://maven.apache.org/SETTINGS/1.0.0"><!-- {SECRET} -->{body}</settings>'


def mirror_xml(name, url):
    return f"<mirrors><mirror><id>{name}</id><mirrorOf>*</mirrorOf><url>{url}</url></mirror></mirrors>"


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


def test_yarn_1_keeps_its_registry_scopes_and_options(env):
    put(
        env.home / ".yarnrc",
        f'# a\nregistry "{WITH_LOGIN}/"\n"@corp:registry" {MIRROR}/corp\n--install.ignore-scripts true\nproxy a\n',
    )
    assert text_of(carried(env), ".yarnrc").splitlines() == [
        f'"registry" "{MIRROR}/"',
        f'"@corp:registry" "{MIRROR}/corp"',
        '"--install.ignore-scripts" true',
    ]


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


def test_a_file_of_logins_is_named_in_a_hint_unless_it_is_granted_or_hidden(env):
    netrc = str(put(env.home / ".netrc", SECRET))
    env.environ["PIP_INDEX_URL"], network = MIRROR, {"allow": ["mirror.example.com"]}
    assert f"--read {netrc}" in str(carried(env, network=network).hints)
    for key in ("read", "hide"):
        assert not carried(env, network=network, filesystem={key: [netrc]}).hints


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


def test_a_gradle_init_script_that_chooses_repositories_stops_the_build_until_it_is_granted(env):
    """Gradle is slow to start, so the real one runs in tests/workflows."""
    script = put(env.home / ".gradle/init.gradle", f"allprojects {{ repositories {{ }} }} // {SECRET}\n")
    stopped = carried(env)
    assert f"--read {script}" in stopped.variables["SANDBOX_GRADLE_STOP"] and SECRET not in str(stopped)
    assert "GradleException" in text_of(stopped, ".gradle/init.d/sandbox.gradle")
    for key in ("read", "hide"):
        assert "SANDBOX_GRADLE_STOP" not in carried(env, filesystem={key: [str(script)]}).variables
    put(script, "println 'hello'\n")
    assert "SANDBOX_GRADLE_STOP" not in carried(env).variables


def test_gradles_properties_keep_mirrors_and_switches(env):
    put(
        env.home / ".gradle/gradle.properties",
        f"corpRepoUrl : https\\://mirror.example.com/\\\n  m\ncorpPassword={SECRET}\nsystemProp.https.proxyHost=a\n"
        f"org.gradle.dependency.verification strict\norg.gradle.jvmargs=-Xmx2g -Dpass={SECRET}\n",
    )
    assert text_of(carried(env), ".gradle/gradle.properties").split() == [
        f"corpRepoUrl={MIRROR}/m",
        "org.gradle.dependency.verification=strict",
        "org.gradle.jvmargs=-Xmx2g",
    ]


def test_a_mirror_on_localhost_or_in_a_folder_out_of_reach_is_named_with_its_cure(env):
    (wheels := env.home / "wheels").mkdir()
    env.environ |= {
        "PIP_EXTRA_INDEX_URL": "http://127.0.0.1:3141/simple",
        "PIP_FIND_LINKS": f"file://{wheels}",
    }
    warnings = "\n".join(carried(env, "pip").warnings)
    assert "--allow localhost:3141" in warnings and f"--read {wheels}" in warnings
    assert not carried(env, "ls").warnings
    cured = carried(env, "pip", network={"allow": ["localhost:3141"]}, filesystem={"read": [str(wheels)]})
    assert not cured.warnings and not cured.hints


# Precedence.


def test_the_settings_of_an_installation_on_path_come_below_the_users(env):
    for program in ("node", "mvn"):
        put(env.home / f"tools/bin/{program}", "", 0o755)
    env.environ["PATH"] = f"{env.home}/tools/bin"
    files(
        env,
        {
            "tools/etc/npmrc": f"registry={MIRROR}/machine\nignore-scripts=true\ncafile=/ca.pem\n",
            ".npmrc": f"registry={MIRROR}/user\n",
            "tools/conf/settings.xml": maven(mirror_xml("machine", MIRROR)),
            ".m2/settings.xml": maven(mirror_xml("user", MIRROR)),
        },
    )
    settings = carried(env)
    assert text_of(settings, ".npmrc").split() == [f"registry={MIRROR}/user", "ignore-scripts=true"]
    assert [line for line in text_of(settings, ".m2/settings.xml").split() if "<id>" in line] == [
        "<id>user</id>",
        "<id>machine</id>",
    ]


def test_a_named_file_replaces_pips_own_and_dev_null_turns_all_off(env):
    files(env, {".pip/pip.conf": "[global]\npre = 1\n", "named": "[global]\nno-index = 1\n"})
    env.environ["PIP_CONFIG_FILE"] = str(env.home / "named")
    assert text_of(carried(env), ".config/pip/pip.conf") == "[global]\nno-index = 1\n"
    env.environ["PIP_CONFIG_FILE"] = "/dev/null"
    assert not text_of(carried(env), ".config/pip/pip.conf")


def test_a_relative_folder_in_cargos_settings_stays_the_same_folder(env):
    put(env.home / "cargo/home/config.toml", "source.v.directory = 'vendor'\n")
    env.environ["CARGO_HOME"] = str(env.home / "cargo/home")
    copy = tomllib.loads(text_of(carried(env), ".cargo/config.toml"))
    assert copy["source"]["v"]["directory"] == str(env.home / "cargo/vendor")
    assert "cargo/home/config.toml" in carried(env, env={"keep": ["CARGO_HOME"]}).files


def test_macos_has_its_own_places(env, monkeypatch):
    put(env.home / "Library/Application Support/go/env", f"GOPROXY={MIRROR}\n")
    source = build_mount_plan(Policy().filesystem, env.work, env.environ).settings_source
    monkeypatch.setattr(sys, "platform", "darwin")
    settings_places._parse.cache_clear()
    env.cleanup.callback(settings_places._parse.cache_clear)
    assert {".config/go/env", "Library/Application Support/go/env"} <= set(
        package_managers.settings(source).files
    )


def test_what_the_user_passes_or_grants_wins(env):
    npmrc = put(env.home / ".npmrc", f"registry={MIRROR}/file\n_authToken={SECRET}\n")
    env.environ |= {"NPM_CONFIG_TAG": "host", "PIP_INDEX_URL": WITH_LOGIN}
    flags = ["--read", npmrc, "-e", "npm_config_tag=flag", "-e", "PIP_INDEX_URL"]
    output = ok(env.sh("cat ~/.npmrc; echo $npm_config_tag$NPM_CONFIG_TAG $PIP_INDEX_URL", flags))
    assert output == f"{npmrc.read_text()}flag {WITH_LOGIN}\n"


def test_a_granted_file_that_a_variable_names_is_used_itself(env):
    env.environ["npm_config_userconfig"] = named = str(put(env.home / "rc", f"registry={WITH_LOGIN}\n"))
    assert "npm_config_userconfig" not in carried(env).variables
    assert carried(env, filesystem={"read": [named]}).variables["npm_config_userconfig"] == named


def test_the_copy_does_not_override_a_granted_file(env):
    put(env.home / "etc/pip/pip.conf", f"[global]\nindex-url = {MIRROR}/machine\npre = 1\n")
    granted = put(env.home / ".pip/pip.conf", f"[global]\nindex-url = {WITH_LOGIN}\n")
    env.environ["XDG_CONFIG_DIRS"] = str(env.home / "etc")
    settings = carried(env, filesystem={"read": [str(granted)]})
    assert text_of(settings, ".config/pip/pip.conf") == "[global]\npre = 1\n"


def test_settings_whose_place_a_grant_takes_are_named(env):
    env.environ["NPM_CONFIG_GLOBALCONFIG"] = machine = str(put(env.home / "global", f"registry={MIRROR}\n"))
    granted = str(put(env.home / ".npmrc", "fund=false\n"))
    assert f"--read {machine}" in carried(env, "npm", filesystem={"read": [granted]}).warnings[0]
    assert not carried(env, "npm", filesystem={"read": [granted, machine]}).warnings


# What must stay outside.


def test_a_variable_in_a_file_is_filled_in_only_where_it_cannot_be_a_credential(env):
    env.environ |= {"URL": f"{WITH_LOGIN}/a", "HOST": "mirror.example.com"}
    put(
        env.home / ".npmrc",
        "registry=${URL}\n@a:registry=https://${HOST}/${SERVICE_TOKEN}/\ntag=${SERVICE_TOKEN}\n"
        f"_authToken=${{GIVEN:-{SECRET}}}\n",
    )
    assert text_of(carried(env, env={"set": {"GIVEN": "a"}}), ".npmrc").split() == [
        f"registry={MIRROR}/a",
        f"@a:registry={MIRROR}/credential-left-out/",
        "_authToken=${GIVEN}",
    ]


def test_a_projects_file_above_the_workspace_holds_but_gets_none_of_the_hosts_variables(env):
    env.work = env.home / "monorepo/part"
    env.environ["URL"] = "https://private.example.com/"
    npmrc = f"registry={MIRROR}\n@a:registry=${{URL}}\n"
    files(env, {"monorepo/part/a": "", "monorepo/.npmrc": npmrc})
    assert MIRROR not in str(carried(env))
    put(env.home / "monorepo/package.json", "{}")
    assert MIRROR in text_of(carried(env), ".npmrc") and "private" not in str(carried(env))


def test_a_password_is_not_taken_for_a_mirror_or_an_alias(env):
    env.environ |= {"BUNDLE_MIRROR__EXAMPLE__COM": SECRET, "BUNDLE_MIRROR__ALL": MIRROR}
    put(env.home / ".cargo/config.toml", f"[alias]\nb = 'build'\np = ['publish', '--token', '{SECRET}']\n")
    settings = carried(env)
    assert SECRET not in str(settings) and settings.variables["BUNDLE_MIRROR__ALL"] == MIRROR
    assert text_of(settings, ".cargo/config.toml") == '[alias]\nb = "build"\n'


def test_a_token_is_not_copied_as_part_of_a_key_or_an_option(env):
    put(env.home / ".npmrc", f"//mirror.example.com/{SECRET}/:_authToken=${{GIVEN}}\n")
    put(env.home / ".gemrc", f"gem: --http-proxy {WITH_LOGIN} --source {WITH_LOGIN}/ -N\n")
    env.environ["GOFLAGS"] = f"-ldflags=-X=main.key={SECRET} -mod=vendor"
    settings = carried(env, env={"set": {"GIVEN": "a"}})
    assert SECRET not in str(settings) and settings.variables["GOFLAGS"] == "-mod=vendor"
    assert text_of(settings, ".gemrc") == f'gem: "--source {MIRROR}/ -N"\n'


@pytest.mark.parametrize(
    "name",
    [".pip/pip.conf", ".config/uv/uv.toml", ".cargo/config.toml", ".m2/settings.xml", ".condarc", ".gemrc"],
)
def test_a_file_that_cannot_be_read_leaves_its_tool_with_no_registry(env, name):
    path = put(env.home / name, f"{{ [ <{SECRET}\n")
    settings = carried(env, "pip", "uv", "cargo", "mvn", "conda", "gem")
    assert UNUSABLE in str(settings.files) and SECRET not in str(settings)
    assert f"--read {path}" in settings.warnings[0] and not carried(env, "ls").warnings
    for key in ("read", "hide"):
        assert UNUSABLE not in str(carried(env, filesystem={key: [str(path)]}))


def test_a_file_that_a_sandbox_could_have_changed_turns_no_switch_off_until_it_is_trusted(env):
    npmrc = put(env.home / "dotfiles/npmrc", "ignore-scripts=true\n")
    (env.home / ".npmrc").symlink_to(npmrc)
    with sandbox_writing(npmrc.parent):
        npmrc.write_text(f"registry={MIRROR}\n")
    settings = carried(env, "npm")
    assert text_of(settings, ".npmrc").split() == [f"registry=https://{UNUSABLE}/", "ignore-scripts=true"]
    assert f"sandbox trust {npmrc}" in settings.warnings[0]
    ok(env.cli("trust", npmrc))
    assert text_of(carried(env), ".npmrc") == f"registry={MIRROR}\n"


def test_a_program_in_the_workspace_does_not_choose_the_installation(env):
    put(env.home / "node/bin/node", "", 0o755)
    put(env.home / "node/etc/npmrc", "ignore-scripts=true\n")
    put(env.work / "node_modules/.bin/node", "", 0o755)
    env.environ["PATH"] = f"{env.work}/node_modules/.bin:{env.home}/node/bin"
    assert text_of(carried(env), ".npmrc") == "ignore-scripts=true\n"


def test_a_hidden_file_that_names_a_mirror_is_reported_when_its_tool_runs(env):
    put(env.home / ".npmrc", f"registry={MIRROR}\n")
    put(env.home / ".pip/pip.conf", "[global]\ntimeout = 5\n")
    tables = {"filesystem": {"hide": ["~/.npmrc", "~/.pip"]}, "network": {"allow": ["example.com"]}}
    [warning] = carried(env, "npm", "pip", **tables).warnings
    assert ".npmrc, which is hidden" in warning and not carried(env, "ls", **tables).warnings


@pytest.mark.parametrize(
    ("tool", "name", "harmless", "text"),
    [
        ("uv", "pyproject.toml", "[tool.uv]\npackage = false", f"[[tool.uv.index]]\nurl = '{MIRROR}'"),
        ("pnpm", "pnpm-workspace.yaml", "", "packages: [a]"),
        ("npm", "package.json", "{}", '{"workspaces": ["a"]}'),
        ("cargo", "Cargo.toml", "[package]", "[workspace]"),
        ("go", "go.work", "", "use ./a"),
        ("cargo", ".cargo/config.toml", "[net]\nretry = 1", "include = ['mirror.toml']"),
    ],
)
def test_settings_that_are_not_copied_are_named(env, tool, name, harmless, text):
    path = put(env.home / name, harmless)
    assert not carried(env, tool).warnings
    path.write_text(text)
    [warning] = carried(env, tool).warnings
    assert f"--read {path}" in warning and not carried(env, tool, filesystem={"read": [str(path)]}).warnings


def test_a_flag_that_a_cloned_project_chose_comes_with_a_caution(env):
    env.work = put(env.home / "clone/sub/a", "").parent
    keys, settings = put(env.home / "keys/a", SECRET), put(env.home / "clone/uv.toml", "")
    settings.write_text(f"find-links = ['{keys.parent}']")
    assert f"the project's {settings} chose that" in carried(env, "uv").warnings[0]
    settings.unlink()
    settings.symlink_to(keys)
    assert f"only if {keys} is the project's" in carried(env, "uv").warnings[0]


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
        "npmScopes: &loop [*loop]",
        f"npmRegistryServer: {'a:' * 50_000}",
    ],
    ids=["aliases", "loop", "long value"],
)
def test_a_file_that_would_take_long_is_refused(env, text):
    put(env.home / ".yarnrc.yml", text)
    assert UNUSABLE in text_of(carried(env), ".yarnrc.yml")


def test_a_time_of_day_is_no_reason_to_crash(env):
    put(env.home / ".config/uv/uv.toml", "exclude-newer = 07:32:00")
    assert text_of(carried(env), ".config/uv/uv.toml") == 'exclude-newer = "07:32:00"\n'


def test_a_member_of_a_larger_project_is_told_of_the_flag(env):
    env.repo()
    put(env.work / "Cargo.toml", "[workspace]")
    env.work = put(env.work / "member/Cargo.toml", "[package]").parent
    assert carried(env, "cargo", "run").warnings[0].endswith("--project")


def test_a_long_token_is_left_out_like_any_other(env):
    env.environ["NPM_CONFIG__AUTHTOKEN"] = token = SECRET * 1000
    put(env.home / ".npmrc", f"registry={MIRROR}\n_authToken={token}\n")
    assert text_of(settings := carried(env), ".npmrc") == f"registry={MIRROR}\n" and not settings.variables


def test_a_folder_for_output_is_kept_if_it_is_in_the_project_and_named_if_not(env):
    env.environ |= {"CARGO_TARGET_DIR": "out", "UV_PROJECT_ENVIRONMENT": "/opt/venv"}
    env.environ["NODE_OPTIONS"] = "--max-old-space-size=8192 --require /opt/hook.js"
    settings = carried(env, "cargo", "uv")
    assert settings.variables == {"CARGO_TARGET_DIR": "out", "NODE_OPTIONS": "--max-old-space-size=8192"}
    assert [warning.split()[-1] for warning in settings.warnings] == ["UV_PROJECT_ENVIRONMENT"]


def test_maven_is_told_of_a_mirror_out_of_reach_though_it_prints_only_colours_on_stderr(env):
    mirror = put(env.root / "mirror/a", "").parent
    put(env.home / ".m2/settings.xml", maven(mirror_xml("local", f"file://{mirror}")))
    settings = carried(env, "mvn")
    assert f"--read {mirror}" in settings.hints_for("Picked up JAVA_TOOL_OPTIONS: x\n\x1b[0m\x1b[0m")[0]
    assert not settings.hints_for("another failure")

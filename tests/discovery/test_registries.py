"""`network.registries` allows downloads from what the user's own settings name, and holds their credentials."""

import json

import pytest
from support.env import SECRET, ok, put, sandbox_writing
from support.origins import Origin
from support.package_settings import (
    MIRROR,
    WITH_LOGIN,
    carried,
    files,
    found,
    held_by,
    hosts_of,
    maven,
    mirror_xml,
    text_of,
)
from support.registries import carries_secret

from sandbox.discovery import registry_defaults
from sandbox.policy import trust
from sandbox.policy.matcher import Rules

HOST, AT_MIRROR = "mirror.example.com", ("mirror.example.com:443",)
NPMRC = f"registry={MIRROR}/npm/\n//{HOST}/npm/:_authToken={SECRET}\n"


@pytest.fixture(autouse=True)
def no_defaults(monkeypatch):
    monkeypatch.setattr(registry_defaults, "_QUESTIONS", [])


def allows(effective, method, path, host=HOST):
    return Rules(effective.policy.network.allow).request(host, 443, method, path).allowed


def test_a_registry_is_allowed_for_downloads_and_audits_only(env):
    files(env, {".npmrc": NPMRC})
    effective = found(env)
    assert allows(effective, "GET", "/files/a.tgz") and allows(effective, "HEAD", "/npm/a")
    assert allows(effective, "POST", "/npm/-/npm/v1/security/advisories/bulk")
    assert not any(allows(effective, method, "/npm/a") for method in ("PUT", "POST", "DELETE", "PATCH"))
    assert held_by(effective) == {SECRET: AT_MIRROR}
    assert SECRET not in str(effective.found.settings) + repr(effective)
    assert "credentials" not in str(effective.found.settings.hints)


def test_a_git_index_is_allowed_for_fetches_of_that_repository_only(env):
    files(env, {".cargo/config.toml": f"registries.corp.index = '{MIRROR}/corp/index.git'"})
    effective = found(env)
    assert allows(effective, "GET", "/corp/index.git/info/refs")
    assert allows(effective, "POST", "/corp/index.git/git-upload-pack")
    assert not allows(effective, "POST", "/corp/index.git/git-receive-pack")
    assert not allows(effective, "GET", "/corp/other.git/info/refs")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".config/go/env", f"GOPROXY={HOST}/go|off\nGOSUMDB=off\nGOPRIVATE=example.org"),
        (".config/go/env", f"GOPROXY=off\nGOSUMDB=example.org+abc {MIRROR}/sumdb"),
        (".condarc", f"channels: ['{MIRROR}/t/{SECRET}/a']\ndenylist_channels: ['https://example.org/a']"),
        (".yarnrc.yml", f"npmRegistryServer: {MIRROR}\nnpmPublishRegistry: https://example.org"),
        (
            ".npmrc",
            "registry=HTTPS://Mirror.Example.com\n@a:registry=https://*.example.org\n@b:registry=${NO}",
        ),
        (
            ".pip/pip.conf",
            f"[global]\nfind-links=/wheels https://example.org:99999\n  {MIRROR}\nproxy=https://example.org",
        ),
        (
            ".cargo/config.toml",
            "[source]\nold = {registry='sparse+https://example.org/', replace-with='new'}\n"
            f"new.registry='sparse+{MIRROR}/'\n[patch.old]\na.git='https://example.org/a'",
        ),
        (
            ".m2/settings.xml",
            maven(
                f"<mirrors><mirror><url>{MIRROR}</url></mirror>"
                "<mirror><url>http://0.0.0.0/</url><blocked>true</blocked></mirror></mirrors>"
            ),
        ),
    ],
)
def test_only_the_urls_that_a_tool_downloads_from_are_allowed(env, name, text):
    files(env, {name: text})
    effective = found(env)
    assert hosts_of(effective) == {HOST} and SECRET not in repr(effective)


# Whose settings count.


def test_a_projects_file_gets_no_rule_and_no_token(env):
    env.work = env.home / "src/project"
    theirs = "registry=https://example.org/\n//example.org/:_authToken=${SERVICE_TOKEN}\n"
    files(env, {"src/package.json": "{}", "src/.npmrc": theirs, "src/project/.npmrc": theirs})
    files(
        env, {".npmrc": f"@corp:registry={MIRROR}\n//example.org/:_authToken={SECRET}\n_authToken={SECRET}"}
    )
    effective = found(env)
    assert hosts_of(effective) == {HOST} and not effective.found.secrets
    assert "registry=https://example.org/" in text_of(effective.found.settings, ".npmrc")


@pytest.mark.parametrize("name", ["project/sub/pip.conf", "project/pip.conf", "venv/pip.conf"])
def test_a_file_in_a_project_needs_trust_even_if_a_variable_names_it(env, name):
    env.work = env.home / "project/sub"
    files(env, {"project/.git/HEAD": "", "project/sub/a": "", "venv/pyvenv.cfg": ""})
    path = put(env.home / name, f"[global]\nindex-url={WITH_LOGIN}")
    env.environ["PIP_CONFIG_FILE"] = str(path)
    assert not hosts_of(found(env)) and not found(env).found.secrets
    trust.trust(path, path.read_bytes())
    assert hosts_of(found(env)) == {HOST}


def test_a_file_that_a_sandbox_changed_gets_no_rule_and_no_token(env):
    files(env, {".netrc": f"machine {HOST} login me password {SECRET}", ".pip/pip.conf": ""})
    with sandbox_writing(env.home / ".pip"):
        path = put(env.home / ".pip/pip.conf", f"[global]\nindex-url={MIRROR}")
    assert not hosts_of(found(env)) and not found(env).found.secrets
    trust.trust(path, path.read_bytes())
    assert held_by(found(env)) == {f"me:{SECRET}": AT_MIRROR}


def test_a_hidden_file_gives_nothing(env):
    files(env, {".npmrc": NPMRC, ".netrc": f"machine example.org login me password {SECRET}"})
    env.environ["PIP_INDEX_URL"] = "https://example.org"
    effective = found(env, filesystem={"hide": ["~/.npmrc", "~/.netrc"]})
    assert hosts_of(effective) == {"example.org"} and not effective.found.secrets


def test_what_the_user_passes_is_allowed_and_stays_as_it_is(env):
    files(env, {".npmrc": NPMRC.replace(SECRET, "${SERVICE_TOKEN}")})
    passed = {"set": {"PIP_INDEX_URL": f"https://me:{SECRET}@example.org"}}
    effective = found(env, env=passed, secrets={"SERVICE_TOKEN": [HOST]})
    assert hosts_of(effective) == {HOST, "example.org"} and not effective.found.secrets
    assert "${SERVICE_TOKEN}" in text_of(effective.found.settings, ".npmrc")


@pytest.mark.parametrize("text", ["[[", "a" + ".a" * 5000 + "=1", "registries.a = {index = 1, token = [2]}"])
@pytest.mark.parametrize("name", [".cargo/config.toml", ".cargo/credentials.toml", ".netrc", "project/uv"])
def test_a_broken_file_gives_nothing(env, name, text):
    env.environ["UV_CONFIG_FILE"] = str(put(env.home / name, text))
    assert not hosts_of(found(env))


# Where a credential goes.


@pytest.mark.parametrize(
    ("contents", "variables", "value"),
    [
        ({".npmrc": f"registry={MIRROR}\n//{HOST}:_authToken={SECRET}"}, {}, SECRET),
        ({".npmrc": f"registry={MIRROR}\n@a:registry=https://example.org\n_authToken={SECRET}"}, {}, SECRET),
        ({".npmrc": "registry=${URL}"}, {"URL": WITH_LOGIN}, f"me:{SECRET}"),
        ({}, {"GOPROXY": f"https://example.org,https://me:p%40ss%2Fword@{HOST},direct"}, "me:p@ss/word"),
        ({}, {"UV_INDEX": f"a={MIRROR} b=https://example.org", "UV_INDEX_A_PASSWORD": SECRET}, SECRET),
        ({}, {"CARGO_REGISTRIES_A_INDEX": f"sparse+{MIRROR}", "CARGO_REGISTRIES_A_TOKEN": SECRET}, SECRET),
        ({".gemrc": f":sources: [{MIRROR}]"}, {"BUNDLE_MIRROR__X": "", "BUNDLE_GEM__CI": SECRET}, None),
        (
            {".gemrc": f":sources: [{MIRROR}]", ".bundle/config": f"BUNDLE_{MIRROR.upper()}/: {SECRET}"},
            {},
            SECRET,
        ),
        (
            {
                ".yarnrc.yml": f"npmScopes: {{a: {{npmRegistryServer: '{MIRROR}', npmAuthToken: '${{NO:-{SECRET}}}'}}}}"
            },
            {"YARN_NPM_REGISTRY_SERVER": "https://example.org"},
            SECRET,
        ),
        # A name that two hosts answer to.
        (
            {
                ".cargo/config.toml": f"registries.a.index = 'sparse+{MIRROR}'",
                ".cargo/credentials": f"registries.a.token = '{SECRET}'",
            },
            {"CARGO_REGISTRIES_A_INDEX": "sparse+https://example.org"},
            None,
        ),
        ({".npmrc": f"registry={MIRROR}\n//{HOST}:8443/:_authToken={SECRET}"}, {}, None),
        ({".npmrc": f"registry={MIRROR}\n//{HOST}/:_authToken=${{UNSET}}"}, {}, None),
        ({".npmrc": f"registry={MIRROR}", ".netrc": f"machine {HOST} login me password {SECRET}"}, {}, None),
        ({".netrc": f"default login me password {SECRET}"}, {"PIP_INDEX_URL": MIRROR}, None),
        ({}, {"PIP_INDEX_URL": WITH_LOGIN.replace("https", "http")}, None),
        ({}, {"PIP_INDEX_URL": f"https://a:b@{HOST}"}, None),
        ({}, {"PIP_INDEX_URL": f"https://me:{SECRET}%0Aa@{HOST}"}, None),
    ],
)
def test_a_credential_is_held_for_its_own_registry_or_not_at_all(env, contents, variables, value):
    files(env, contents)
    env.environ |= variables
    effective = found(env)
    assert held_by(effective) == ({value: AT_MIRROR} if value else {})
    assert HOST in hosts_of(effective) and SECRET not in str(effective.found.settings)


def test_maven_gets_only_the_servers_of_its_repositories_and_no_encrypted_password(env):
    def settings(password):
        servers = "".join(
            f"<server><id>{name}</id><username>me</username><password>{text}</password></server>"
            for name, text in [("corp", password), ("deploy", "another-password")]
        )
        files(env, {".m2/settings.xml": maven(f"<servers>{servers}</servers>{mirror_xml('corp', MIRROR)}")})
        return found(env)

    assert held_by(effective := settings("${env.SERVICE_TOKEN}")) == {f"me:{SECRET}": AT_MIRROR}
    assert "deploy" not in text_of(effective.found.settings, ".m2/settings.xml")
    assert not (effective := settings("{abcdefgh=}")).found.secrets
    assert "without the credentials" in str(effective.found.settings.hints)


def test_a_netrc_is_read_as_its_tools_read_it(env):
    env.environ["PIP_INDEX_URL"] = MIRROR
    text = f"""\ufeff# machine {HOST} login old password old-password\r
        machine example.org login me password another-password
        macdef init
        machine {HOST} login macro password macro-password

        machine\t{HOST.upper()}
          user me account a password "with #\\"space"
        default login me password default-password"""
    files(env, {".netrc": text})
    assert held_by(effective := found(env)) == {'me:with #"space': AT_MIRROR}
    assert text_of(effective.found.settings, ".netrc").split()[::2] == ["machine", "login", "password"]


def test_a_login_alone_allows_nothing_until_a_rule_for_downloads_names_its_host(env):
    env.environ["BUNDLE_MY___GEMS__EXAMPLE__COM"] = f"me:{SECRET}"
    assert not hosts_of(found(env))
    [hint] = found(env).found.settings.hints_for("Could not reach my-gems.example.com.")
    assert hint.endswith("--allow 'GET,HEAD my-gems.example.com'")
    assert not found(env, network={"allow": ["my-gems.example.com", "GET *"]}).found.secrets
    assert list(held_by(found(env, network={"allow": ["GET,HEAD my-gems.example.com"]}))) == [f"me:{SECRET}"]


def test_without_the_profile_the_hint_offers_it(env):
    files(env, {".npmrc": NPMRC})
    assert "-p packages\n" in "".join(carried(env).hints.values())
    files(env, {".npmrc": f"registry={MIRROR}/t/{SECRET}/"})
    assert "-p packages" not in "".join(carried(env).hints.values())


# A second host, and bounds.


def test_cargos_files_come_from_the_host_that_its_index_has_named(env):
    def answer(folder, url):
        return put(
            env.home / f".cargo/registry/index/{folder}-{'0' * 16}/config.json", json.dumps({"dl": url})
        )

    files(env, {".cargo/config.toml": f"registries.a.index = 'sparse+{MIRROR}/'"})
    answer(f"{HOST}-x.example.org", "https://example.org/")
    for url in (
        "http://localhost:8080/",
        7,
        f"https://me:{SECRET}@example.org",
        "https://{crate}.example.org",
    ):
        answer(HOST, url)
        assert hosts_of(found(env)) == {HOST}
    answer(HOST, "https://files.example.com/{crate}")
    assert hosts_of(found(env)) == {HOST, "files.example.com"}
    with sandbox_writing(env.home / ".cargo/registry"):
        answer(HOST, "https://example.org/")
    assert hosts_of(found(env)) == {HOST}


def test_what_the_system_policy_does_not_permit_is_left_out(env, system_policy):
    files(env, {".npmrc": f"{NPMRC}@a:registry=https://example.org"})
    system_policy(f'network.allow = ["GET {HOST}/npm/**"]\n[secrets]')
    assert found(env).policy.network.allow == (f"GET {HOST}:443/npm/**",) and not found(env).found.secrets
    system_policy(
        f'network.allow = ["{HOST}"]\nsecrets.SANDBOX_REGISTRY_TOKEN_MIRROR_EXAMPLE_COM = ["{HOST}"]'
    )
    assert hosts_of(found(env)) == {HOST} and held_by(found(env)) == {SECRET: AT_MIRROR}


def test_a_tunnelled_registry_gets_no_secret(env):
    files(env, {".npmrc": NPMRC})
    assert not found(env, network={"tunnel": [HOST]}).found.secrets


# Through the command. These commands ask only the test's own server.


def test_why_names_the_file_and_nothing_shows_the_credential(env):
    npmrc = put(env.home / ".npmrc", NPMRC)
    why = ok(env.cli("why", f"{MIRROR}/npm/a", "-p", "packages"))
    assert f"from {npmrc}\n" in why and "SANDBOX_REGISTRY_TOKEN_MIRROR_EXAMPLE_COM" in why
    assert env.cli("why", "PUT", f"{MIRROR}/npm/a", "-p", "packages").returncode == 1
    assert SECRET not in why + ok(env.run("true", flags=["-p", "packages", "--dry-run"]))


@pytest.mark.parametrize("flags", [[], ["--keep-home"]])
def test_every_backend_and_a_kept_home_get_a_login_that_works(backend_env, flags):
    env, origin = backend_env, Origin(backend_env)
    env.environ["PIP_INDEX_URL"] = origin.url
    files(env, {".netrc": f"machine {origin.name} login me password {SECRET}"})
    for _ in range(2):
        result = env.sh(
            "cat ~/.netrc; curl -sSn $PIP_INDEX_URL/echo", ["-p", "packages", *origin.unlisted, *flags]
        )
        assert "Basic" in ok(result) and SECRET not in result.stdout + str(env.events()) and not result.stderr
        assert carries_secret(origin.requests[-1]["headers"])

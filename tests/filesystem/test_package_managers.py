"""What is copied of a package manager's settings, and what is said of the rest."""

import sys
import tomllib

import pytest
from support.env import SECRET, ok, put, sandbox_writing
from support.package_settings import MIRROR, UNUSABLE, WITH_LOGIN, carried, files, maven, mirror_xml, text_of

from sandbox import Policy
from sandbox.filesystem import package_managers, settings_places
from sandbox.filesystem.plan import build_mount_plan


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


def test_a_file_of_logins_is_named_in_a_hint_unless_it_is_granted_or_hidden(env):
    netrc = str(put(env.home / ".netrc", SECRET))
    env.environ["PIP_INDEX_URL"], network = MIRROR, {"allow": ["mirror.example.com"]}
    assert f"--read {netrc}" in str(carried(env, network=network).hints)
    for key in ("read", "hide"):
        assert not carried(env, network=network, filesystem={key: [netrc]}).hints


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

"""With no setting, a registry is what the installed tool says. No program that could have been planted is asked."""

import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from support.env import put, sandbox_writing
from support.package_settings import MIRROR, files, found, hosts_of, maven, mirror_xml

from sandbox.discovery import registry_defaults

TOOLS = (Path(__file__).parents[2] / ".tools/extra/bin").resolve()
DEFAULT = "default.example.com"


@pytest.fixture
def only(monkeypatch):
    """Ask just these programs."""
    questions = registry_defaults._QUESTIONS
    return lambda *programs: monkeypatch.setattr(
        registry_defaults, "_QUESTIONS", [each for each in questions if each.program in programs]
    )


@pytest.fixture
def fake(env, only):
    """Makes a `uv`, which is first on PATH and logs each call."""
    only("uv")

    def make(name="tools/bin/uv", start="#!/bin/sh\n"):
        answer = f"echo 'default package index (by default: <https://{DEFAULT}/simple>)'"
        path = put(env.home / name, f"{start}(pwd; env) >> {env.root}/calls\n{answer}\n", 0o755)
        env.environ["PATH"] = f"{path.parent}:{env.environ['PATH']}"
        return path

    return make


def calls(env):
    return path.read_text() if (path := env.root / "calls").exists() else ""


def test_each_real_tool_names_its_default_until_a_setting_takes_its_place(env):
    env.environ["PATH"] = f"{TOOLS}:{env.environ['PATH']}"
    effective = found(env)
    asked = {layer.source.split()[3].rstrip(",") for layer in effective.found.layers}
    assert asked >= {"pip", "uv", "npm", "pnpm", "yarn", "cargo", "go", "Maven", "Gradle", "gem", "conda"}
    script = "from pip._internal.models.index import PyPI; print(PyPI.netloc, PyPI.file_storage_domain)"
    index, its_files = subprocess.check_output([TOOLS / "python3", "-c", script], text=True).split()
    go = urlsplit(env.host("go env GOPROXY").split(",")[0]).hostname
    assert hosts_of(effective) >= {index, its_files, go}

    mirrors = {
        ".npmrc": f"registry={MIRROR}",
        ".yarnrc.yml": f"npmRegistryServer: {MIRROR}",
        ".cargo/config.toml": "source.crates-io.replace-with = 'vendored'",
        ".config/go/env": f"GOPROXY={MIRROR}\nGOSUMDB=off",
        ".config/uv/uv.toml": f"[[index]]\nurl = '{MIRROR}'\ndefault = true",
        ".pip/pip.conf": f"[global]\nindex-url = {MIRROR}",
        ".m2/settings.xml": maven(mirror_xml("corp", MIRROR)),
        ".gradle/gradle.properties": f"mirrorUrl={MIRROR}",
        ".gemrc": f":sources: [{MIRROR}]",
        ".condarc": f"channels: [{MIRROR}/a]",
    }
    files(env, mirrors)

    assert not [layer.source for layer in found(env).found.layers if layer.source.startswith("the default")]
    assert not hosts_of(found(env)) & {index, its_files, go}
    env.environ["PIP_EXTRA_INDEX_URL"] = f"https://{index}/simple"
    assert its_files in hosts_of(found(env))


def test_a_tool_is_asked_once_away_from_the_project_and_again_when_it_changes(env, fake):
    program = fake()
    assert hosts_of(found(env)) == hosts_of(found(env)) == {DEFAULT}
    assert calls(env).startswith("/\n") and calls(env).count("HOME=") == 1
    assert "SERVICE_TOKEN" not in calls(env) and f"HOME={env.home}\n" not in calls(env)
    program.write_text(program.read_text().replace(DEFAULT, "example.org"))
    assert hosts_of(found(env)) == {"example.org"}
    for entry in (env.state / "default-registries").iterdir():
        entry.write_text("[")
    assert hosts_of(found(env)) == {"example.org"}


def test_a_tool_that_hangs_is_ended_and_not_asked_at_the_next_start(env, fake, monkeypatch):
    monkeypatch.setattr(registry_defaults, "_TIMEOUT_SECONDS", 0.5)
    fake(start=f"#!/bin/sh\necho HOME= >> {env.root}/calls; sleep 600\n")
    assert hosts_of(found(env)) == hosts_of(found(env)) == set()
    assert calls(env) == "HOME=\n"


@pytest.mark.parametrize("hide", [True, False])
def test_hiding_or_breaking_the_users_file_does_not_open_the_default(env, fake, hide):
    fake()
    files(env, {".config/uv/uv.toml": f"index-url = '{MIRROR}'" if hide else "[["})
    assert not hosts_of(found(env, filesystem={"hide": ["~/.config/uv"] * hide}))


@pytest.mark.parametrize(
    "name",
    ["project/sub/bin/uv", "project/bin/uv", "venv/bin/uv", "a/node_modules/.bin/uv", ".asdf/shims/uv"],
)
def test_a_projects_program_or_a_shim_is_not_run(env, fake, name):
    env.work = env.home / "project/sub"
    files(env, {"project/.git/HEAD": "", "project/sub/a": "", "venv/pyvenv.cfg": ""})
    fake(name)
    assert DEFAULT not in hosts_of(found(env)) and not calls(env)


def test_the_program_behind_a_shim_is_asked(env, fake):
    fake(".asdf/installs/uv/1.0/bin/uv")
    put(env.home / ".asdf/shims/uv", "#!/bin/sh\n", 0o755)
    env.environ["PATH"] = f"{env.home}/.asdf/shims"
    assert hosts_of(found(env)) == {DEFAULT}


@pytest.mark.parametrize("written", ["", "tools", "tools/lib/python/site-packages", "shell"])
def test_a_program_is_not_run_if_a_sandbox_could_write_it_or_what_it_loads(env, fake, written):
    (shell := env.home / "shell/bin").mkdir(parents=True)
    fake(start=f"#!{shutil.copy('/bin/sh', shell)}\n")
    with sandbox_writing(env.home / (written or "tools/src")):
        pass
    assert (DEFAULT in hosts_of(found(env))) == bool(calls(env)) == (not written)


def test_a_python_tool_runs_without_the_pth_files_that_lead_into_projects(env, fake, only):
    only("pip")
    answer = f"--index-url <url> (default https://{DEFAULT}) "
    script = f"#!{sys._base_executable}\nimport sys\nif sys.flags.no_site and sys.flags.isolated: print({answer!r})"
    put(fake("tools/bin/pip"), script, 0o755)
    assert hosts_of(found(env)) == {DEFAULT}

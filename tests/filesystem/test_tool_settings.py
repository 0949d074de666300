import json
import os
from pathlib import Path

import pytest
from support.env import SECRET, ok, put, sandbox_writing
from support.toolchains import with_tool

EXTRA = (Path(__file__).parents[2] / ".tools/extra").resolve()


@pytest.fixture(autouse=True)
def nested(env):
    """The workspace is a subfolder of a project, which is not directly in home."""
    env.work = env.home / "src/project/sub"
    env.work.mkdir(parents=True)


def install(folder, program, *versions):
    for version in versions:
        put(folder / version / "bin" / program, f"#!/bin/sh\necho {version}", 0o755)


def chosen(env, script, **options):
    """What `script` prints, which must be the same inside as outside."""
    result = env.sh(script, **options)
    assert (ok(result), result.stderr) == (env.host(script), "")
    return result.stdout.strip()


@pytest.fixture
def mise(env):
    (env.home / ".local/bin").mkdir(parents=True)
    (env.home / ".local/bin/mise").symlink_to(EXTRA / "bin/mise")
    data = env.home / ".local/share/mise"
    install(data / "installs/node", "node", "18.0.0", "20.0.0", "22.0.0")
    env.environ |= {"PATH": f"{data}/shims:{env.environ['PATH']}", "MISE_OFFLINE": "1"}
    config = f"[tools]\nnode = '20' # {SECRET}\n[env]\nAPI_TOKEN = '{SECRET}'\n"
    put(env.home / ".config/mise/config.toml", config)
    env.host("mise reshim")


def test_mise_chooses_as_it_does_outside(env, mise):
    assert chosen(env, "node") == "20.0.0"
    put(env.home / "src/.tool-versions", "nodejs 18\n")
    assert chosen(env, "node") == "18.0.0"
    put(env.work.parent / ".nvmrc", "22\n")
    put(env.home / ".config/mise/conf.d/a.toml", "settings.idiomatic_version_file_enable_tools = ['node']")
    assert chosen(env, "node") == "22.0.0"
    put(env.work.parent / "mise.toml", "[tools]\r\nnode = { version = '20' }\r\n")
    put(env.work.parent / "mise.old.toml", "tools.node = '18'")
    env.host("cd ..; mise trust")
    assert chosen(env, "node") == "20.0.0"
    env.environ["MISE_ENV"] = "old"
    assert chosen(env, "node", flags=["--review"]) == "18.0.0"
    env.environ["MISE_NODE_VERSION"] = "22"
    assert chosen(env, "node") == "22.0.0"


def test_mise_follows_the_xdg_variables(env, mise):
    env.host(f"mkdir {env.root}/data; mv ~/.local/share/mise {env.root}/data; mv ~/.config {env.root}/config")
    env.environ |= {"XDG_DATA_HOME": f"{env.root}/data", "XDG_CONFIG_HOME": f"{env.root}/config"}
    assert chosen(env, "mise exec -- node") == "20.0.0"


def test_mise_trusts_only_what_the_user_trusts(env, mise):
    for folder in (env.work, env.work / "inner", env.home / "elsewhere"):
        put(folder / "mise.toml", "[tools]\nnode = '22'\n[env]\nA = 'b'\n")
    assert "not trusted" in env.run("node").stderr
    env.host("mise trust --ignore")
    assert chosen(env, "node") == "20.0.0"
    env.host("mise trust; cd ~/elsewhere; mise trust")
    assert chosen(env, "node") == "22.0.0"
    assert "not trusted" in env.attempt("cd inner; node")
    assert "elsewhere" not in env.attempt("ls -R ~/.local/state")


def test_mises_variables_are_left_out_and_named_when_one_is_missed(env, mise):
    put(
        env.home / "src/mise.toml",
        f"env.A = '{SECRET}'\n[tools.node]\nversion = '22'\npostinstall = '{SECRET}'",
    )
    env.host("cd ~/src; mise trust")
    output = env.attempt("mise env; cat ~/.config/mise/* ~/src/mise.toml")
    assert "22.0.0" in output and SECRET not in output
    script, config = "mise exec -- sh -uc 'echo $API_TOKEN'", env.home / ".config/mise/config.toml"
    assert f"--read {config}" in env.sh(script).stderr
    assert chosen(env, script, flags=["--read", config]) == SECRET


def test_rbenv_chooses_as_it_does_outside(env):
    with_tool(env, "rbenv")
    install(env.home / ".rbenv/versions", "ruby", "3.0", "3.1", "3.2", "3.3")
    env.host("rbenv rehash; rbenv global 3.0")
    env.environ["PATH"] = f"{env.home}/.rbenv/shims:{env.environ['PATH']}"
    assert chosen(env, "ruby") == "3.0"
    for folder, version in ((env.home, "3.1"), (env.work.parent, "3.2"), (env.work / "inner", "3.3")):
        put(folder / ".ruby-version", f"{version}\r\n")
    assert chosen(env, "ruby; cd inner; ruby; cd; ruby").split() == ["3.2", "3.3", "3.1"]


@pytest.mark.parametrize("flags", [[], ["--keep-home"]])
def test_conda_runs_in_an_environment_without_its_stored_variables(env, flags):
    env.environ["PATH"] += f":{EXTRA}/condabin"
    prefix = env.home / ".conda/envs/mine"
    install(prefix.parent, "tool", "mine")
    put(prefix / "conda-meta/history", f"# cmd: conda install -c https://me:{SECRET}@example.com a\n")
    put(prefix / "conda-meta/state", json.dumps({"env_vars": {"API_TOKEN": SECRET}}))
    result = env.sh(f"cat {prefix}/conda-meta/*; conda run -n mine sh -uc 'tool; echo $API_TOKEN'", flags)
    assert result.stdout.split() == ["{}mine"] and f"--read {prefix}/conda-meta/state" in result.stderr


FILES = {
    ".asdfrc": "legacy_version_file = yes\n",
    ".config/uv/.python-version": "3.12\n",
    ".cache/node/corepack/lastKnownGood.json": '{"pnpm": "9.1.0"}',
    "src/.tool-versions": "\ufeffnodejs 22 lts/*\r\npython ref:v3 path:~/a system\r\n",
    "src/.sdkmanrc": "java=21.0.2-tem\n",
    "src/rust-toolchain": '[toolchain]\nchannel = "1.80"\n',
    "src/project/global.json": '{"sdk": {"version": "8.0.100"}}',
    "src/project/package.json": '{"volta": {"node": "22.0.0"}}',
}


@pytest.mark.parametrize("flags", [[], ["--keep-home"]])
def test_each_version_file_is_at_its_own_path(env, flags):
    for name, text in FILES.items():
        put(env.home / name, text)
    chosen(env, f"cd; cat {' '.join(FILES)}", flags=flags)


def test_a_kept_home_follows_the_hosts_choice(env):
    path = put(env.home / ".tool-versions", "nodejs 22")
    chosen(env, "cat ~/.tool-versions", flags=["--keep-home"])
    path.unlink()
    chosen(env, "test ! -e ~/.tool-versions", flags=["--keep-home"])


def test_a_version_file_above_a_workspace_outside_home_is_there_too(env):
    env.work = env.root / "disk/a/b"
    env.work.mkdir(parents=True)
    for path in (env.root / "disk/.nvmrc", env.work.parent / ".nvmrc", env.home / ".tool-versions"):
        put(path, "22\n")
    chosen(env, "cat ../.nvmrc ../../.nvmrc ~/.tool-versions")


def test_npm_keeps_its_prefix(env):
    put(env.home / "npm/bin/a", "")
    put(env.home / ".npmrc", "fund=false\r\nprefix = ${HOME}/npm\r\n")
    assert ok(env.sh("echo $NPM_CONFIG_PREFIX")) == f"{env.home}/npm\n"


def test_only_versions_are_copied(env):
    put(env.work.parent / ".nvmrc", f"22\nTOKEN={SECRET}\n")
    put(env.work.parent / "package.json", json.dumps({"packageManager": "pnpm@9", "config": SECRET}))
    result = env.sh("cat ../.nvmrc ../package.json")
    assert result.stdout == '22\n{"packageManager": "pnpm@9"}' and "not a version" in result.stderr


def test_a_hidden_version_file_is_not_copied(env):
    path = put(env.home / "src/.nvmrc", "22")
    assert "No such file" in env.attempt(f"cat {path}", flags=["--hide", path])


def test_a_cloned_projects_symlink_is_followed_only_to_a_version_file_or_once_trusted(env):
    put(env.work.parent / ".nvmrc", "22")
    (env.work.parent / ".node-version").symlink_to(".nvmrc")
    (link := env.work.parent / ".python-version").symlink_to(env.home / ".ssh/id_ed25519")
    result = env.sh("cat ../.node-version ../.python-version")
    assert result.stdout == "22" and f"sandbox trust {link}" in result.stderr
    ok(env.cli("trust", link))
    assert ok(env.sh("cat ../.python-version")) == SECRET


def test_a_symlink_in_home_is_followed_unless_a_run_made_it(env):
    (env.home / ".tool-versions").symlink_to(put(env.home / "dotfiles/versions", "nodejs 22"))
    assert chosen(env, "cat ~/.tool-versions") == "nodejs 22"
    with sandbox_writing(env.home):
        (env.home / ".nvmrc").symlink_to(env.home / ".ssh/id_ed25519")
    result = env.sh("cat ~/.nvmrc; echo it ran")
    assert result.stdout == "it ran\n" and "sandbox trust" in result.stderr


def test_an_unusable_file_is_named_and_stops_nothing(env):
    os.mkfifo(env.home / "src/.nvmrc")
    put(env.home / "src/rust-toolchain.toml", "[")
    put(env.home / "src/global.json", "{")
    (env.home / "src/.python-version").mkdir()
    result = env.run("true")
    assert result.returncode == 0 and result.stderr.count("may not hold") == 3

import os
import pwd
import time
from types import SimpleNamespace

import pytest
from support.env import SECRET, ok, put

from sandbox.filesystem import system, toolchains

SCRIPT = "#!/bin/sh\necho works"


def on_path(env, *folders):
    env.environ["PATH"] += "".join(f":{env.home / folder}" for folder in folders)


def readable(env, names, **options):
    """Which of these files under home a real sandbox can read."""
    script = f'cd; for name in {" ".join(names)}; do cat "$name" >/dev/null 2>&1 && echo "$name"; done'
    return env.attempt(script, **options).split()


def as_the_user(env, script):
    """Change the host at a time that no run's period includes: file times come from a coarse clock."""
    env.host(f"cd; {script}")
    time.sleep(0.03)


def test_a_toolchain_under_home_is_readable_and_opens_nothing_else(env):
    put(env.home / "tool/bin/tool", '#!/bin/sh\ncat "${0%/*}/../share/data"', 0o755)
    put(env.home / "tool/share/data", "its data")
    for name in ("tool/credentials", "secret", ".cargo/credentials.toml", ".cargo/bin/x", "bin/x"):
        put(env.home / name, SECRET if "bin" not in name else "")
    env.environ["PATH"] += f":{env.home}/tool/bin:{env.home}/bin:{env.home}/.cargo/bin:{env.home}"
    output = env.attempt(
        "tool; cat ~/tool/credentials ~/secret ~/.cargo/credentials.toml; touch ~/tool/bin/x"
    )
    assert "its data" in output and SECRET not in output and "Read-only" in output


# For each folder under home: its entry on PATH if it has one, the files that it needs, and its credentials.
CONDA = (
    "bin/python lib/libssl.so ssl/cacert.pem conda-meta/zlib.json",
    ".condarc conda-meta/state conda-meta/history envs/a/conda-meta/state pkgs/urls.txt ssl/a.key pip.conf",
)
MAVEN = ("bin/m2.conf boot/plexus-classworlds-2.jar conf/logging/a lib/a.jar", "conf/settings.xml")
NODE = ("bin/node lib/node_modules/npm/a include/a", "etc/npmrc")
JDK = ("bin/java lib/modules conf/security/java.security", "conf/management/jmxremote.password")
LAYOUTS = {
    "miniconda3": ("bin", *CONDA),
    ".pyenv/versions/miniconda3": (None, *CONDA),
    "maven": ("bin", *MAVEN),
    ".sdkman/candidates/maven/3.9": (None, *MAVEN),
    ".sdkman/candidates/java/21": (None, *JDK),
    ".sdkman/candidates/gradle/9": (None, "bin/gradle lib/a.jar", "init.d/repo.gradle gradle.properties"),
    ".nvm/versions/node/v22": (None, *NODE),
    ".asdf/installs/nodejs/22": (None, *NODE),
    ".volta/tools/image/node/22": (None, *NODE),
    ".local/share/mise/installs/terraform/1": (None, "terraform", "a.tfvars .env"),
    ".asdf/installs/golang/1": (None, "go/bin/go go/src/fmt/a.go", "go/.netrc"),
    ".rustup/toolchains/stable": (None, "bin/rustc lib/a.so", "credentials.toml"),
    "go": ("bin", "bin/go pkg/tool/a src/fmt/a.go go.env", ".env"),
    ".dotnet": (".", "dotnet host/fxr/8/a sdk/8.0/a", "corefx/cryptography/x509stores/my/a.pfx"),
    "venv": ("bin", "bin/activate lib/a pyvenv.cfg", "pip.conf"),
    "work/api": ("bin", "bin/serve", "ssl/server.key src/a conf/a.properties bin/.env"),
    "scripts": (".", "deploy common.sh", ".env token.txt private/deploy"),
    "crowded": (".", " ".join(f"{number}.sh" for number in range(20)), ".env private/a"),
    ".cargo": ("bin", "bin/cargo", "credentials.toml"),
    ".gem": (
        None,
        "ruby/3.1.0/gems/a/a.rb ruby/3.1.0/specifications/a",
        "credentials ruby/3.1.0/cache/bundler/a",
    ),
    ".rvm": (None, "rubies/3/bin/ruby gems/3/gems/a", "user/db gems/3/cache/bundler/a"),
    ".rubies/3.3": (None, "bin/ruby lib/a", "etc/gemrc"),
    ".nodenv": (None, "version versions/22/bin/node", "versions/22/etc/npmrc"),
    "moved-pyenv": ("shims", "shims/python version versions/3/bin/python", "versions/3/pip.conf"),
    ".local/share/fnm/node-versions/v22/installation": (None, *NODE),
    ".volta": (None, "layout.v4 tools/user/platform.json", "hooks.json"),
    ".local/share/mise/installs/pipx-a/1": (None, "bin/a a/pyvenv.cfg a/lib/a", "a/uv-receipt.toml"),
    ".ghcup": (None, "bin/ghc ghc/9/lib/a", "config.yaml"),
    ".julia": (None, "juliaup/juliaup.json juliaup/julia-1/bin/julia", "servers/a/auth.toml"),
    ".luarocks": (None, "share/lua/5.4/a.lua", "upload_config.lua"),
    ".config/composer": (None, "vendor/autoload.php", "auth.json"),
    ".cache/node/corepack": (None, "v1/pnpm/9/bin/a", "a"),
    "R": (None, "x86_64-pc-linux-gnu-library/4.4/a/DESCRIPTION", "analysis/data.csv"),
    "texmf": (None, "tex/latex/a.sty", "letters/a.tex"),
    "texlive/2025": ("bin/x86_64-linux", "bin/x86_64-linux/tex texmf-dist/a", "install-tl.log"),
    "miniforge": (
        "condabin",
        "condabin/conda envs/a/bin/a envs/a/etc/conda/activate.d/gcc_activate.sh",
        "envs/a/.condarc envs/a/conda-meta/state envs/a/etc/conda/activate.d/env_vars.sh",
    ),
    ".local": ("bin", "bin/a lib/a", "share/keyrings/login share/uv/credentials/a"),
}


def test_a_sandbox_reads_the_parts_of_toolchains_and_not_their_credentials(env):
    needed, secret = [], []
    for folder, (entry, parts, credentials) in LAYOUTS.items():
        needed += [f"{folder}/{name}" for name in parts.split()]
        secret += [f"{folder}/{name}" for name in credentials.split()]
        on_path(env, *([f"{folder}/{entry}"] if entry else []))
    for name in (*needed, *secret):
        put(env.home / name, SECRET, 0o755 if name.endswith(("deploy", "terraform", ".env")) else 0o644)
    assert env.attempt(f"cd; grep -ls {SECRET} {' '.join(needed + secret)}").split() == needed


# Each case has a script that is run in home, a PATH or other variables, and the paths under home that are mounted.
CASES = {
    "installation": ("mkdir -p t/bin t/lib t/keys", "~/t/bin", "t/bin t/lib"),
    "nothing_but_parts": ("mkdir -p go/bin go/pkg/tool go/src; touch go/LICENSE", "~/go/bin", "go"),
    "version_manager": (
        "mkdir -p .pyenv/versions/3.12/lib .pyenv/versions/3.13/lib .pyenv/cache",
        "",
        ".pyenv/versions",
    ),
    "linked_version": (
        "mkdir -p .pyenv/versions .pyenv/cache t/lib t/keys; ln -s ~/t .pyenv/versions/mine",
        "",
        ".pyenv/versions t/lib",
    ),
    "moved_part": (
        "mkdir -p .local/bin disk/lib; ln -s ~/disk/lib .local",
        "~/.local/bin",
        ".local/bin disk/lib",
    ),
    "renamed_part": ("mkdir -p .local/bin; ln -s ~/.ssh .local/lib", "~/.local/bin", ".local/bin"),
    "part_that_leads_out": ("mkdir -p t/bin t/a u/share; ln -s ~/u/share t", "~/t/bin", "t/bin"),
    "home": ("mkdir bin lib; install /dev/null tool", "~:~/..:~/bin", "bin"),
    "shared_folder": ("mkdir -p .config/lib .cargo/bin .cargo/lib", "~/.config:~/.cargo/bin", ".cargo/bin"),
    "shared_folder_of_another_home": ("mkdir -p u/.config/lib", "~/u/.config", ""),
    "top_level_folder": ("", "/etc", ""),
    "relative_entry": ("mkdir bin", ".~/bin", ""),
    "crowded_project": (
        "mkdir -p t/bin t/keys; cd t; touch $(seq -f erts-%g 13)",
        "~/t/bin",
        "t/bin " + " ".join(sorted(f"t/erts-{n + 1}" for n in range(13))),
    ),
    "part_that_holds_a_shared_folder": (
        "mkdir -p .local/bin .local/lib/a",
        "PATH=~/.local/bin XDG_DATA_HOME=~/.local/lib/a",
        ".local/bin",
    ),
    "shared_folder_with_only_parts": (
        "mkdir -p .pyenv/versions .pyenv/a u/.local/lib; ln -s ~/u/.local .pyenv/versions/a",
        "",
        ".pyenv/versions u/.local/lib",
    ),
    "variable_of_another_shape": ("touch .ssh/config", "UV_PYTHON_INSTALL_DIR=~/.ssh JAVA_HOME=~/.ssh", ""),
    "variable": ("mkdir -p u/cpython-3/lib u/keys", "UV_PYTHON_INSTALL_DIR=~/u", "u/cpython-3"),
    "data_folder_by_variable": ("mkdir -p t/bin t/share", "PATH=~/t/bin XDG_DATA_HOME=~/t/share", "t/bin"),
    "data_folder_by_link": ("mkdir -p t/bin t/share .local; ln -s ~/t/share .local", "~/t/bin", "t/bin"),
    "data_folder_as_a_part": ("mkdir -p .local/share", "HOMEBREW_PREFIX=~/.local", ""),
    "checkout": (
        "mkdir -p t/.git t/bin t/lib t/share; printf '#!/bin/sh\\n. ../lib/a' > t/bin/a",
        "~/t/bin",
        "t/bin t/lib",
    ),
    "user_site": ("mkdir -p .local/lib/python3.12 .local/lib/a", "", ".local/lib/python3.12"),
    "user_base": ("mkdir -p u/lib/python3.12 u/keys", "PYTHONUSERBASE=~/u", "u/lib"),
    "folder_that_tools_add_to": ("mkdir -p .gem/ruby/3/gems go/bin", "", ".gem/ruby go/bin"),
    "packages_in_a_shared_folder": ("mkdir -p .config/gems", "GEM_HOME=~/.config", ""),
    "planted_packages": ("mkdir -p t/gems; ln -s ~/t project", "GEM_HOME=~/project/t", ""),
    "go_programs": ("install /dev/null .ssh/tool", "GOBIN=~/.ssh", ".ssh/tool"),
    "library": ("mkdir -p t/a/b; touch t/a/b/c.py t/d.py", "PYTHONPATH=~/t", "t"),
    "library_among_data": (
        "mkdir -p t/a t/keys t/.b; touch t/a/b.pm t/c.pm t/keys/a t/token t/.b/a.pm",
        "PERL5LIB=~/t",
        "t/a t/c.pm",
    ),
    "library_in_a_project": ("mkdir -p t/.git t/src; touch t/src/a.py", "PYTHONPATH=~/t/src", ""),
    "project_in_a_library": (
        "mkdir -p t/a/b/.git t/c; touch t/a/b/a.py t/c/a.py t/c/.env t/d.py",
        "PYTHONPATH=~/t",
        "t/d.py",
    ),
    "home_as_a_library": ("touch a.py", "PYTHONPATH=~", ""),
    "planted_library": ("mkdir t; touch t/a.py; ln -s ~/t project", "PYTHONPATH=~/project/t", ""),
    "class_path": ("mkdir t; touch a.jar t/b.jar", "CLASSPATH=~/a.jar:~/t/*:~/.ssh/id_ed25519", "a.jar t"),
    "lua_path": ("mkdir t; touch t/a.lua", "LUA_PATH=~/t/?.lua;~/t/?/init.lua;;", "t"),
    "shared_library": ("mkdir t; touch t/liba.so.1.2 t/key", "LD_LIBRARY_PATH=~/t", "t/liba.so.1.2"),
    "pkg_config": (
        "mkdir -p t/lib/pkgconfig t/include t/keys",
        "PKG_CONFIG_PATH=~/t/lib/pkgconfig",
        "t/include t/lib",
    ),
    "program_by_variable": (
        "mkdir -p t/bin t/lib t/a; install /dev/null t/bin/cc",
        "CC=~/t/bin/cc",
        "t/bin t/lib",
    ),
    "linked_program": ("mkdir bin; install /dev/null tool; ln -s ~/tool bin", "~/bin", "bin tool"),
    "linked_data": ("mkdir bin; ln -s ~/.ssh/id_ed25519 bin; ln -s ~/.ssh bin/a", "~/bin", "bin"),
    "planted_folder": ("mkdir -p t/bin; ln -s ~/t/bin project", "~/project/bin", ""),
    "planted_program": (
        "mkdir project/bin; install /dev/null tool; ln -s ~/tool project/bin",
        "~/project/bin",
        "",
    ),
    "cloned_folder_link": ("mkdir -p c/.git t/bin; ln -s ~/t/bin c", "~/c/bin", ""),
    "cloned_program_link": (
        "mkdir -p c/.git c/bin; install /dev/null tool; ln -s ~/tool c/bin",
        "~/c/bin",
        "c/bin",
    ),
    "cloned_interpreter_link": (
        "mkdir -p c/.git c/bin t/bin; install /dev/null t/bin/python3; ln -s ~/t/bin/python3 c/bin",
        "~/c/bin",
        "c/bin t",
    ),
}


def toolchain_mounts(env, mount_plan):
    mounts = (mount for mount in mount_plan.mounts if (mount.role, mount.access) == ("toolchain", "read"))
    return sorted(
        os.path.relpath(mount.path, env.home) for mount in mounts if not mount.path.startswith("/opt/")
    )


@pytest.mark.parametrize("case", CASES)
def test_a_toolchain_is_granted_only_the_parts_that_it_needs(env, make_plan, monkeypatch, case):
    script, variables, expected = CASES[case]
    env.host(f"cd; {script}")
    monkeypatch.chdir("/")
    for setting in (variables if "=" in variables else f"PATH={variables}").split():
        name, _, value = setting.partition("=")
        env.environ[name] = value.replace("~", str(env.home))
    assert toolchain_mounts(env, make_plan()) == expected.split()


@pytest.mark.parametrize("dot_local", ["home/.local", "other/.local"])
def test_a_linked_dot_local_keeps_its_share_out_of_reach(env, dot_local):
    names = [str(put(env.root / "disk" / name, "")) for name in ("bin/a", "lib/a", "share/keyrings/login")]
    (env.root / dot_local).parent.mkdir(exist_ok=True)
    (env.root / dot_local).symlink_to(env.root / "disk")
    on_path(env, env.root / dot_local / "bin")
    assert readable(env, names) == names[:2]


def test_the_accounts_home_counts_when_home_is_another_folder(env, make_plan, monkeypatch):
    env.host("cd; mkdir -p account/bin account/share")
    on_path(env, "account/bin")
    assert toolchain_mounts(env, make_plan()) == ["account"]
    monkeypatch.setattr(pwd, "getpwuid", lambda _: SimpleNamespace(pw_dir=str(env.home / "account")))
    assert toolchain_mounts(env, make_plan()) == ["account/bin"]


def test_settings_in_a_system_folder_are_masked_unless_they_are_granted(env, make_plan, monkeypatch):
    names = ["conda/.condarc", "conda/bin/conda", "maven/conf/settings.xml", "maven/conf/logging/a"]
    paths = [str(put(env.root / "opt" / name, SECRET)) for name in names]
    monkeypatch.setattr(system, "_SYSTEM_FOLDERS", [str(env.root / "opt")])
    monkeypatch.setattr(toolchains, "_SYSTEM_PARENT", str(env.root / "opt"))
    assert [make_plan().mounts.covering(path).access for path in paths] == ["blank", "read", "hide", "read"]
    assert all(map(make_plan(read=[str(env.root / "opt")]).mounts.is_visible, paths))


def same_as_outside(env, script):
    result = env.sh(script)
    assert (ok(result), result.stderr) == (env.host(script), "")
    return result.stdout


def test_each_language_finds_its_installed_packages(env):
    env.environ["PATH"] = "/usr/bin:/bin"
    files = {
        f"{env.host('python3 -m site --user-site').strip()}/in_site.py": "print('site')",
        "py/on_path/__init__.py": "print('path')",
        "perl5/lib/perl5/Mine.pm": 'print "perl\\n"; 1',
        "npm/lib/node_modules/mine/index.js": "console.log('node')",
        "c/include/mine.h": "#define MINE c",
        "pages/man1/mine.1": ".TH MINE 1",
        "gem/lib/mine.rb": "puts :ruby",
        "gem/a.gemspec": "Gem::Specification.new('mine', '1') { _1.summary = _1.author = 'a'; _1.files = Dir['*/*'] }",
    }
    for name, text in files.items():
        put(env.home / name, text)
    env.environ["XDG_DATA_HOME"] = str(env.home / "data")
    env.host("cd ~/gem; gem build -q a.gemspec; gem install --local --user-install -N mine-1.gem")
    folders = {"PYTHONPATH": "py", "PERL5LIB": "perl5/lib/perl5", "NODE_PATH": "npm/lib/node_modules"}
    folders |= {"CPATH": "c/include", "MANPATH": "pages"}
    env.environ |= {name: str(env.home / folder) for name, folder in folders.items()}
    script = (
        "python3 -c 'import in_site, on_path'; perl -MMine -e1; node -r mine -e 1; ruby -rmine -e1\n"
        "echo MINE | cpp -P -include mine.h; basename $(man -w mine)"
    )
    assert same_as_outside(env, script).split() == ["site", "path", "perl", "node", "ruby", "c", "mine.1"]


def test_a_crowded_library_keeps_its_other_files_out_of_reach(env):
    env.host("cd; mkdir -p py/keys; cd py; touch $(seq -f a%g.py 20) .env keys/a")
    env.environ["PYTHONPATH"] = str(env.home / "py")
    assert readable(env, ["py/a1.py", "py/.env", "py/keys/a"]) == ["py/a1.py"]


def test_a_library_keeps_its_data_but_not_its_dotenv_files(env):
    env.host("cd; mkdir -p py/app/conf; cd py/app; touch a.py .env.local conf/.env conf/data.json")
    env.environ["PYTHONPATH"] = str(env.home / "py")
    names = [f"py/app/{name}" for name in (".env.local", "conf/.env", "conf/data.json")]
    assert readable(env, names) == names[2:]


def test_a_project_on_a_search_path_is_named_and_can_be_granted(env):
    put(env.home / "other/src/mine.py", "print('works')")
    env.host("git init -q ~/other")
    env.environ["PYTHONPATH"] = folder = f"{env.home}/other/src"
    assert f"--read {folder}" in env.run("true").stderr
    result = env.python("import mine", flags=["--read", folder])
    assert (result.stdout, result.stderr) == ("works\n", "")


def test_a_global_version_file_that_is_left_out_is_named(env):
    target = put(env.home / "dotfiles/pyenv-version", "3.12")
    env.host(f"mkdir ~/.pyenv; ln -s {target} ~/.pyenv/version")
    assert f"--read {target}" in env.run("true").stderr


# What a run leaves behind.


def test_planted_code_opens_no_folder_of_a_library(env):
    as_the_user(env, "mkdir -p other project/a project/private; touch project/a/a.py project/private/key")
    ok(env.sh("touch private/a.py"))
    env.environ["PYTHONPATH"] = str(env.work)
    assert readable(env, ["project/a/a.py", "project/private/key"], cwd=env.home / "other") == [
        "project/a/a.py"
    ]


def test_a_planted_marker_opens_no_environments(env):
    as_the_user(
        env, "mkdir -p other project/bin project/envs/a/lib; touch project/bin/a project/envs/a/lib/a"
    )
    ok(env.sh("mkdir condabin"))
    on_path(env, "project/bin")
    assert readable(env, ["project/bin/a", "project/envs/a/lib/a"], cwd=env.home / "other") == [
        "project/bin/a"
    ]


@pytest.fixture
def venv(env):
    """The workspace's virtual environment is active, and its interpreter is under home but not on PATH."""
    put(env.home / "python/bin/python3", '#!/bin/sh\ncat "$HOME/python/lib/os" "$VIRTUAL_ENV/lib64/a"', 0o755)
    put(env.home / "python/lib/os", "it ")
    put(env.work / ".venv/lib/a", "works")
    as_the_user(
        env,
        "mkdir other project/sub; cd project/.venv; mkdir bin; touch pyvenv.cfg; ln -s lib lib64\n"
        "ln -s ~/python/bin/python3 bin/python",
    )
    env.environ |= {"VIRTUAL_ENV": f"{env.work}/.venv", "PATH": f"{env.work}/.venv/bin:/usr/bin:/bin"}


@pytest.mark.parametrize("folder", ["project/sub", "other"])
def test_a_past_workspaces_environment_works_and_its_planted_links_lead_nowhere(env, venv, folder):
    put(env.home / "private/bin/python3", SECRET, 0o755)
    ok(env.sh("ln -s ~/.ssh .venv/share; ln -s ~/private/bin/python3 .venv/bin/python3"))
    result = env.sh("python; cat ~/.ssh/id_ed25519 ~/private/bin/python3", cwd=env.home / folder)
    assert result.stdout == "it works"


def test_a_link_that_is_passed_over_is_named_and_can_be_trusted(env, venv):
    link = env.work / ".venv/bin/python"
    assert f"sandbox trust {link}" in env.run("true").stderr
    ok(env.cli("trust", link))
    result = env.run("python")
    assert result.stdout == "it works" and "sandbox trust" not in result.stderr


def test_a_link_that_the_host_checks_out_in_a_past_workspace_adds_no_folder(env):
    put(env.home / "private/bin/a", "")
    as_the_user(env, "mkdir other; ln -s ~/private/bin project/old")
    ok(env.run("true"))
    as_the_user(env, "ln -s ~/private/bin project/new")
    for link, expected in (("new", []), ("old", ["private/bin/a"])):
        on_path(env, f"project/{link}")
        assert readable(env, ["private/bin/a"], cwd=env.home / "other") == expected


@pytest.mark.parametrize(
    "plant",
    [
        "mkdir -p pkg/tool conda-meta host/fxr; touch bin/m2.conf; echo home = ~/.ssh > pyvenv.cfg",
        "mv vendor pkg",
    ],
)
def test_a_planted_marker_does_not_make_a_project_a_distribution(env, plant):
    as_the_user(
        env, "mkdir -p other project/bin project/src project/vendor/tool; touch project/bin/a project/src/a"
    )
    ok(env.sh(plant))
    on_path(env, "project/bin")
    assert readable(env, ["project/bin/a", "project/src/a"], cwd=env.home / "other") == ["project/bin/a"]


def test_a_planted_script_opens_no_more_of_a_checkout(env):
    as_the_user(env, "mkdir -p other project/bin project/lib; touch project/lib/a; git init -q project")
    ok(env.sh("printf '#!/bin/sh\\nlib' > bin/a"))
    on_path(env, "project/bin")
    assert readable(env, ["project/bin/a", "project/lib/a"], cwd=env.home / "other") == ["project/bin/a"]


@pytest.mark.parametrize("granted", ["~", "~/.local", "~/.cargo"])
def test_toolchains_outlast_a_run_that_could_write_them(env, granted):
    for name in (".cargo/bin/crate", ".local/share/pipx/a/bin/tool", ".sdkman/candidates/java/21/bin/jdk"):
        put(env.home / name, SCRIPT, 0o755)
    put(env.home / "go/src/a", "works\n")
    as_the_user(
        env, "mkdir -p .local/bin go/bin go/pkg/tool; ln -s ~/.local/share/pipx/a/bin/tool .local/bin"
    )
    on_path(env, ".cargo/bin", "go/bin", ".sdkman/candidates/java/current/bin")
    env.sh("touch ~/new ~/.local/bin/new ~/.cargo/bin/new", flags=["--write", granted])
    as_the_user(env, "ln -s ~/.sdkman/candidates/java/21 .sdkman/candidates/java/current")
    result = env.sh("crate; tool; jdk; cat ~/go/src/a")
    assert (result.stdout.split(), result.stderr) == (["works"] * 4, "")


@pytest.mark.parametrize(
    ("text", "harmless"),
    [
        ("cafile=/etc/ssl/ca.pem\r\n\nregistry = https://mirror.example.com/npm/\n", True),
        ("registry=https://me:fake@mirror.example.com/", False),
        ("registry=https://mirror.example.com/0123fake4567/", False),
        ("prefix=/usr/local\n//mirror.example.com/:_authToken=fake", False),
    ],
)
def test_a_systems_settings_file_is_masked_unless_each_line_is_harmless(tmp_path, text, harmless):
    assert toolchains._has_only_harmless_settings(str(put(tmp_path / "npmrc", text))) == harmless

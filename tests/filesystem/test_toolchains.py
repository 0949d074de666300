import os

import pytest
from support.env import SECRET, put

from sandbox.filesystem.toolchains import toolchain_paths
from sandbox.util.pathnames import within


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


# Each case has a script that is run in home, a PATH, and the paths under home that are granted.
CASES = {
    "installation": ("mkdir -p t/bin t/lib t/keys", "~/t/bin", "t/bin t/lib"),
    "distribution": ("mkdir -p go/bin go/pkg/tool", "~/go/bin", "go go/bin"),
    "version_manager": ("mkdir -p .pyenv/versions .pyenv/cache", "", ".pyenv/versions"),
    "home": ("mkdir bin lib", "~:~/..:~/bin", "bin"),
    "shared_folder": ("mkdir -p .config .cargo/bin .cargo/lib", "~/.config:~/.cargo/bin", ".cargo/bin"),
    "top_level_folder": ("", "/etc", ""),
    "relative_entry": ("", "usr/bin", ""),
    "linked_program": ("mkdir bin; install /dev/null tool; ln -s ~/tool bin", "~/bin", "bin tool"),
    "linked_data": ("mkdir bin; ln -s ~/.ssh/id_ed25519 ~/.ssh bin", "~/bin", "bin"),
    "planted_folder": ("ln -s ~/.ssh project/bin", "~/project/bin", ""),
    "planted_program": (
        "mkdir project/bin; install /dev/null tool; ln -s ~/tool project/bin",
        "~/project/bin",
        "project/bin",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_toolchain_is_granted_only_the_parts_that_it_needs(env, monkeypatch, case):
    script, search_path, expected = CASES[case]
    env.host(f"cd; {script}")
    monkeypatch.chdir("/")
    environ = {"PATH": search_path.replace("~", str(env.home))}
    granted = toolchain_paths(environ, str(env.home), lambda path: within(path, str(env.work)))
    assert sorted({os.path.relpath(path.real, env.home) for path in granted}) == expected.split()

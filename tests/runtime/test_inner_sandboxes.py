"""The hint for a sandbox that fails inside ours. The agents' messages are as their real programs print them."""

import shutil

import pytest
from support.env import put

from sandbox.runtime import inner_sandboxes

CAUSE = "the kernel is not at fault"
BWRAP = (
    "bwrap: No permissions to create a new namespace, likely because the kernel does not allow non-privileged"
)


@pytest.mark.parametrize(
    "command", ["./bwrap --unshare-user --ro-bind / / true", "./bwrap --ro-bind / / true", "unshare -U true"]
)
def test_a_refused_namespace_is_explained(backend_env, command):
    shutil.copy(shutil.which("bwrap"), backend_env.work)  # An image need not have it.
    result = backend_env.sh(command)
    assert result.returncode == 1 and result.stderr.count(CAUSE) == 1


def test_another_failure_of_the_same_program_is_not(env):
    result = env.run("bwrap", "--no-such-option")
    assert result.returncode == 1 and "sandbox:" not in result.stderr


def test_chromium_is_told_its_flag(env):
    errors = env.sh("chromium --headless --dump-dom about:blank").stderr
    assert CAUSE in errors and "give the browser --no-sandbox" in errors and "Puppeteer" in errors


@pytest.mark.parametrize("stream", [1, 2])
def test_an_agent_that_goes_on_for_long_and_exits_with_0_is_told_its_profile(env, stream):
    put(env.work / "codex", f"#!/bin/sh\nunshare -U true 2>&{stream}; seq 100000 >&{stream}", 0o755)
    result = env.run("./codex")
    assert result.returncode == 0 and "Codex's own sandbox" in result.stderr and "-p codex" in result.stderr


@pytest.mark.parametrize(
    ("output", "argv", "cure"),
    [
        (
            "warning: Codex's Linux sandbox uses bubblewrap and needs access to create",
            ["make"],
            ": -p codex with",
        ),
        (BWRAP, ["npx", "@openai/codex@latest"], ": -p codex with"),
        (BWRAP, ["sh", "-c", "cd a && claude -p hi"], ": -p claude,"),
        ("Sandbox disabled: sandbox is enabled but dependencies are missing: socat", [], ": -p claude,"),
        ("ERROR:zygote_host_impl_linux.cc:130] No usable sandbox! If this is a Debian", [], "--no-sandbox"),
        ("sandbox-exec: sandbox_apply: Operation not permitted", ["swift"], "switch the inner one off"),
    ],
)
def test_each_program_gets_its_own_cure(output, argv, cure):
    [hint] = inner_sandboxes.hints(output, argv)
    assert cure in hint and not inner_sandboxes.hints("all is well", argv)

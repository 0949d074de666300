"""The self-test reports each guard that is missing."""

import subprocess
from contextlib import closing

from sandbox import Policy, Sandbox
from sandbox.backends.selftest import SelfTest


def test_the_self_test_fails_every_guard_without_a_sandbox_and_none_with_one(env):
    with closing(SelfTest()) as self_test:
        assert self_test.findings(b"") == {"a command runs": False}
        with Sandbox(Policy(), self_test.workspace) as box:
            assert list(self_test.findings(box.run(self_test.command).stdout).values()) == [True] * 6
        findings = self_test.findings(subprocess.check_output(self_test.command, cwd=self_test.workspace))
    assert len(findings) == 6 and [name for name in findings if findings[name]] == [
        "the workspace is writable"
    ]

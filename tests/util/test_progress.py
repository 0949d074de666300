import sys

import pytest
from support.env import Terminal, put

# The step that is measured cannot end until its progress has been seen.
SLOWED = """import os, sys, time
from sandbox.cli import main
from sandbox.review import copy_layer, writer
def slow(*arguments, clone=writer.clone):
    while not os.path.exists("../seen"):
        time.sleep(0.02)
    return clone(*arguments)
copy_layer.clone = writer.clone = slow
sys.exit(main.run(sys.argv[1:]))"""


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["apply"], "applying: 0 of 1 files"),
        (["exec", "--review", "true"], "copying the workspace for review"),
    ],
    ids=["apply", "copy"],
)
def test_a_slow_step_shows_its_progress_and_then_clears_it(env, arguments, text):
    put(env.work / "a", "old")
    env.environ["SANDBOX_OVERLAY"] = "0"
    assert "files" not in env.sh("echo new > a", ["--review"]).stderr
    terminal = Terminal(env, [sys.executable, "-c", SLOWED, *arguments])
    terminal.expect(text)
    put(env.home / "seen", "")
    terminal.expect("\r\x1b[K")
    assert terminal.wait() == 0

import shutil
import subprocess
import sys

import pytest
from support.env import ok, put
from support.records import ROOT

from sandbox import SandboxError
from sandbox.cli import main


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (SandboxError("no good"), 125, "sandbox: no good"),
        (FileNotFoundError(2, "No such file", "a"), 125, "sandbox: a: No such file"),
        (ZeroDivisionError(), 125, "internal error"),
        (KeyboardInterrupt(), 130, ""),
    ],
    ids=["ours", "the system's", "a bug", "Ctrl-C"],
)
def test_our_own_failures_have_an_exit_status_of_their_own(monkeypatch, capsys, error, status, message):
    def fail(*_):
        raise error

    assert main.run(["--version"]) == 0
    monkeypatch.setattr(main, "_invoke", fail)
    assert main.run(["--version"]) == status and message in capsys.readouterr().err


def test_a_usage_error_is_not_mistaken_for_a_commands_status(capsys):
    assert (
        main.run(["exec", "--no-such-flag"]) == 125 and "see: sandbox exec --help" in capsys.readouterr().err
    )


def test_no_file_of_ours_takes_the_place_of_a_closed_stream():
    source = """
import os, sys
from sandbox.cli import main
main.run = lambda _: os.open(sys.executable, os.O_RDONLY)
os.closerange(0, 3)
main.main()
"""
    assert subprocess.run([sys.executable, "-c", source]).returncode >= 3


@pytest.mark.parametrize("program", ["python3", "sandbox-first"])
def test_the_launch_script_imports_nothing_from_pythonpath(tmp_path, program):
    """bin/sandbox starts the Python beside it, or where there is none, the generated entry point."""
    arguments = "" if program == "python3" else "-Pm sandbox"
    put(tmp_path / "bin" / program, f'#!/bin/sh\nexec {sys.executable} {arguments} "$@"', 0o755)
    script = shutil.copy(ROOT / "bin/sandbox", tmp_path / "bin")
    planted = put(tmp_path / "work/sandbox.py", "print('planted'); raise SystemExit").parent
    options = {"env": {"PYTHONPATH": str(planted)}, "cwd": planted, "capture_output": True, "text": True}
    assert ok(subprocess.run([script, "--version"], **options)).startswith("sandbox ")
    assert ok(subprocess.run([sys.executable, "-Pm", "sandbox", "--version"], **options)) == "planted\n"


@pytest.mark.parametrize("arguments", [["--help"], ["exec", "true"]])
def test_heavy_libraries_are_not_imported_without_need(env, arguments):
    argv = [sys.executable, "-X", "importtime", "-m", "sandbox", *arguments]
    imported = subprocess.run(argv, env=env.environ, capture_output=True, text=True, check=True).stderr
    assert "typer" in imported and not any(
        name in imported for name in ("mitmproxy", "openai", "docker", "textual")
    )


@pytest.mark.parametrize("command", [[], ["exec"], ["learn"]])
def test_help_is_a_command_too(env, command):
    assert ok(env.cli("help", *command)) == ok(env.cli(*command, "--help"))


def test_help_for_an_unknown_command_names_a_similar_one(env):
    result = env.cli("help", "exce")
    assert result.returncode == 125 and "No such command" in result.stderr and "exec" in result.stderr

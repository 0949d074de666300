import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.env import COMMAND, Terminal, ok, put
from support.named import Named
from support.records import ROOT

from sandbox import SandboxError
from sandbox.audit import runs
from sandbox.cli import commands, main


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


def test_what_was_printed_before_an_interrupt_is_not_lost():
    source = """
from sandbox.cli import main
def interrupted(*_):
    print("plan")
    raise KeyboardInterrupt
main._invoke = interrupted
main.main()
"""
    done = subprocess.run([sys.executable, "-Ec", source], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (130, "plan\n")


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
    assert ("typer" in imported) == (arguments == ["--help"])
    assert not any(name in imported for name in ("mitmproxy", "openai", "docker", "textual"))


@pytest.mark.parametrize("command", [[], ["exec"], ["learn"]])
def test_help_is_a_command_too(env, command):
    assert ok(env.cli("help", *command)) == ok(env.cli(*command, "--help"))


def test_help_for_an_unknown_command_names_a_similar_one(env):
    result = env.cli("help", "exce")
    assert result.returncode == 125 and "No such command" in result.stderr and "exec" in result.stderr


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_a_shell_completes_commands_run_ids_and_names(env, shell):
    Named(env, "web").up()
    ok(env.run("true"))
    run = env.events()[0]["run"]
    env.environ["PATH"] += f":{Path(COMMAND).parent}"
    put(env.home / f".{shell}rc", "PS1='ready> '\n")
    if shell == "zsh":
        env.host(
            """echo 'autoload -Uz compinit; compinit; eval "$(sandbox --show-completion)"' >> ~/.zshrc"""
        )
    else:
        installing = Terminal(env, [shutil.which(shell), "-i"])
        installing.type("sandbox --install-completion; exit\n")
        assert installing.wait() == 0, installing.screen
    terminal = Terminal(env, [shutil.which(shell), "-i"])
    for typed, completed in {
        "verif": "verify",
        f"logs {run[:7]}": f"logs {run}",
        "exec --resume la": "exec --resume last",
        "diff we": "diff web",
        "help lea": "help learn",
    }.items():
        terminal.expect("ready> ")
        terminal.type(f"sandbox {typed}\t\x01echo GOT \n")
        terminal.expect(f"GOT sandbox {completed}\r\n")


def test_every_run_parameter_completes_runs(env):
    parameters = [
        each
        for name in commands.COMMANDS
        for each in commands.load(name).params
        if "RUN" in (each.metavar or "")
    ]
    assert len(parameters) > 10
    for parameter in parameters:
        assert [item.value for item in parameter.shell_complete(None, "la")] == ["last"], parameter.name


def test_only_the_latest_runs_are_offered(env):
    assert runs.complete_run("") == ["last"]
    for number in range(30):
        os.utime(put(runs.log_path(f"a{number:011x}"), ""), (number, number))
    put(runs.folder() / "a$(stray).jsonl", "")
    assert runs.complete_run("A") == [f"a{number:011x}" for number in range(29, 9, -1)]
    assert runs.complete_run("a00000000000") == ["a00000000000"] and runs.complete_run("../*") == []

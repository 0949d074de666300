"""Completion in real shells, installed as the docs say."""

import os
import shutil
from pathlib import Path

import pytest
from support.env import COMMAND, Terminal, ok, put
from support.named import Named

from sandbox.audit import runs
from sandbox.cli import main


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_a_shell_completes_commands_run_ids_and_names(env, shell):
    Named(env).up()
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
        "diff de": "diff dev",
        "help lea": "help learn",
    }.items():
        terminal.expect("ready> ")
        terminal.type(f"sandbox {typed}\t\x01echo GOT \n")
        terminal.expect(f"GOT sandbox {completed}\r\n")


def test_every_run_parameter_completes_runs(env):
    parameters = [
        each for name in main.COMMANDS for each in main.load(name).params if "RUN" in (each.metavar or "")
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

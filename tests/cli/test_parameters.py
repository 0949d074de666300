import random
from importlib import import_module

import pytest
import typer

from sandbox.cli import commands, parameters


@pytest.mark.parametrize("name", ["exec", "shell"])
def test_a_plain_command_line_means_what_it_does_to_typer(name):
    parser, command = commands.load(name), import_module(f"sandbox.cli.{name}").command
    flags = [flag for each in parser.params for flag in (*each.opts, *each.secondary_opts) if flag[0] == "-"]
    others = ["a", "b c", "", "-", "--", "--", "-x", "--help", "-qC.", "=", "5"]
    rng, understood = random.Random(1), 0
    for _ in range(1500):
        words = [
            rng.choice((rng.choice(flags), f"{rng.choice(flags)}={rng.choice(others)}", rng.choice(others)))
            for _ in range(rng.randrange(5))
        ] + rng.choice(([], ["--", "ls", "-l"], ["ls", "--review"]))
        if not (plain := parameters.parse_plain(command, words, None)):
            continue
        understood += 1
        try:
            context = parser.make_context(name, list(words))
        except typer.TyperException as error:
            pytest.fail(f"{words}: {error}")
        typed = {key for key in context.params if context.get_parameter_source(key).name == "COMMANDLINE"}
        assert typed == plain.typed, words
        assert _comparable(context.params) == _comparable(plain.values), words
    assert understood > 200


def _comparable(values):
    """typer's parser has a tuple, which may be empty, where the command is given a list or None."""
    return {
        key: (list(value) or None) if isinstance(value, tuple | list) else value
        for key, value in values.items()
    }

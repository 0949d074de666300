"""Reads the tables of facts that the package ships as TOML files."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any


@cache
def load(name: str) -> dict[str, Any]:
    """`name` is the file's path in the package, as in `filesystem/home.toml`."""
    return tomllib.loads((Path(__file__).parents[1] / name).read_text())

"""Runs a page's blocks in order, as root of a network with only loopback, where we are example.com."""

import re
import subprocess
import sys
from pathlib import Path

from support import origins, recipes
from support.env import COMMAND, ScratchEnv, put
from support.network import bring_up_loopback
from support.scripted import ScriptedModel


def blocks(page, *kinds):
    return [
        (kind, text)
        for kind, text in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page.read_text())
        if kind in kinds
    ]


def _prepare(env):
    model, site = ScriptedModel(env), origins.Origin(env, "example.com", port=443)
    config = (
        f'network = {{resolve."example.com" = "127.0.0.1", upstream_ca = "{site.network["upstream_ca"]}"}}'
    )
    put(env.home / ".config/sandbox/config.toml", f'{config}\nagent.base_url = "{model.url}"')


if __name__ == "__main__":
    bring_up_loopback()
    page, env = Path(sys.argv[1]), ScratchEnv(Path(sys.argv[2]))
    check = (recipes.prepare if page.name == "recipes.md" else _prepare)(env)
    environ = env.environ | {
        "PATH": f"{env.environ['PATH']}:{Path(COMMAND).parent}",
        "DOCKER_HOST": "unix:///nowhere",
    }
    for kind, text in blocks(page, "sh", "python"):
        argv = ["bash", "-exc", text] if kind == "sh" else [sys.executable, "-c", text]
        subprocess.run(argv, cwd=env.work, env=environ, stdin=subprocess.DEVNULL, check=True)
    if check:
        check()

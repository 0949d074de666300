"""The machine's own tools, for tests that use real ones."""

import os
import shutil

HOST = dict(os.environ)


def with_tool(world, name):
    """Put a tool on the world's PATH, wherever this machine keeps it."""
    if not shutil.which(name, path=world.env["PATH"]):
        found = shutil.which(name, path=HOST["PATH"])
        assert found, f"{name} is not installed; scripts/test installs what the tests need"
        world.env["PATH"] += f":{os.path.dirname(found)}"
    for variable, folder in (("RUSTUP_HOME", ".rustup"), ("PYENV_ROOT", ".pyenv")):
        if os.path.isdir(path := HOST.get(variable, f"{HOST['HOME']}/{folder}")):
            world.env[variable] = path

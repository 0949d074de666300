"""The machine's own tools, for tests that use real ones."""

import os
import shutil

from uv import find_uv_bin

HOST = dict(os.environ)


def with_tool(env, name):
    """Put a tool on the PATH of `env`, wherever this machine keeps it."""
    if name == "uv":  # scripts/test installs it into the virtual environment, which is not on PATH.
        (folder := env.home / ".local/bin").mkdir(parents=True, exist_ok=True)
        shutil.copy(find_uv_bin(), folder)
    if not shutil.which(name, path=env.environ["PATH"]):
        found = shutil.which(name, path=HOST["PATH"])
        assert found, f"{name} is not installed; scripts/test installs what the tests need"
        env.environ["PATH"] += f":{os.path.dirname(found)}"
    for variable, folder in (("RUSTUP_HOME", ".rustup"), ("PYENV_ROOT", ".pyenv")):
        if os.path.isdir(path := HOST.get(variable, f"{HOST['HOME']}/{folder}")):
            env.environ[variable] = path

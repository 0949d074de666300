"""Which folders the programs on PATH need. Each is granted read-only, and none implies the rest of home."""

import os
from collections.abc import Callable, Iterator, Mapping

from sandbox.filesystem.links import Trace, trace
from sandbox.filesystem.mounts import within

# Version managers keep programs apart from the shims on PATH. For each: the variable that moves it, its
# usual places under home, and the parts that hold programs. Their caches and credentials stay out.
_MANAGERS = (
    ("PYENV_ROOT", (".pyenv",), ("bin", "libexec", "plugins", "pyenv.d", "shims", "version", "versions")),
    ("RBENV_ROOT", (".rbenv",), ("bin", "libexec", "plugins", "rbenv.d", "shims", "version", "versions")),
    ("RUSTUP_HOME", (".rustup",), ("settings.toml", "toolchains", "update-hashes")),
    ("NVM_DIR", (".nvm",), ("alias", "nvm.sh", "versions")),
    ("SDKMAN_DIR", (".sdkman",), ("candidates",)),
    ("ASDF_DATA_DIR", (".asdf",), ("bin", "installs", "lib", "plugins", "shims")),
    ("MISE_DATA_DIR", (".local/share/mise",), ("installs", "shims")),
    ("VOLTA_HOME", (".volta",), ("bin", "tools")),
    ("UV_PYTHON_INSTALL_DIR", (".local/share/uv/python",), ("",)),
    ("HOMEBREW_PREFIX", (), ("Cellar", "bin", "include", "lib", "opt", "sbin", "share")),
)
MANAGER_VARIABLES = tuple(variable for variable, _, _ in _MANAGERS)
HOME_VARIABLES = (
    "JAVA_HOME",
    "GOROOT",
    "DOTNET_ROOT",
    "MAVEN_HOME",
    "GRADLE_HOME",
    "CONDA_PREFIX",
    "VIRTUAL_ENV",
)
# What an installed program finds beside its `bin`. The folder above may be somebody's project.
_BESIDE_BIN = ("bin", "include", "lib", "lib64", "libexec", "pyvenv.cfg", "share", "ssl")
# A file that marks a folder as one whole distribution: a JDK, Go, conda, Maven, .NET.
_DISTRIBUTIONS = ("lib/jrt-fs.jar", "pkg/tool", "conda-meta", "bin/m2.conf", "host/fxr")
# Folders under home that many programs share, which are never one program's own.
_SHARED = (".local", ".local/share", ".local/state", ".config", ".cache", ".cargo", "Library", "Downloads")


def toolchain_paths(environ: Mapping[str, str], home: str, skip: Callable[[str], bool]) -> Iterator[Trace]:
    """The paths to grant. Nothing is taken from, or by way of, a path for which `skip` is true."""
    shared = {f"{home}/{name}" for name in _SHARED}

    def is_shared(folder: str) -> bool:
        return within(home, folder) or folder in shared or folder.count("/") < 2

    def usable(path: str) -> Iterator[Trace]:
        if os.path.isabs(path) and os.path.exists(path):
            found = trace(path)
            if not is_shared(found.real) and not any(skip(link) for link, _ in found.links):
                yield found

    def installation(prefix: str) -> Iterator[Trace]:
        if prefix == f"{home}/.local":  # Where `pip install --user` and `npm -g` put a program's code.
            yield from usable(f"{prefix}/lib")
        elif not is_shared(prefix) and not skip(prefix):
            whole = any(os.path.exists(f"{prefix}/{mark}") for mark in _DISTRIBUTIONS)
            for path in [prefix] if whole else [f"{prefix}/{name}" for name in _BESIDE_BIN]:
                yield from usable(path)

    def program(path: str, depth: int = 0) -> Iterator[Trace]:
        for found in usable(path):
            if os.path.isfile(found.real) and os.access(found.real, os.X_OK):
                yield found
                folder = os.path.dirname(found.real)
                before, marker, _ = found.real.partition("/lib/node_modules/")
                if marker:
                    yield from usable(before + marker)
                elif os.path.basename(folder) == "bin":
                    yield from installation(os.path.dirname(folder))
                    if depth == 0:  # A tool in a virtual environment needs that environment's interpreter.
                        yield from program(f"{folder}/python", 1)

    for variable, usual, parts in _MANAGERS:
        for root in [environ[variable]] if variable in environ else [f"{home}/{place}" for place in usual]:
            if os.path.isdir(root):
                for part in parts:
                    yield from usable(f"{root}/{part}")
    for variable in HOME_VARIABLES:
        for found in usable(environ.get(variable, "")):
            yield Trace("", found.links)
            yield from installation(found.real)
    for entry in dict.fromkeys(environ.get("PATH", "").split(":")):
        for found in usable(entry):
            yield found
            if not skip(found.real) and not found.real.startswith("/usr/"):
                if os.path.basename(found.real) == "bin":
                    yield from installation(os.path.dirname(found.real))
                for link in _outward_links(found.real):
                    yield from program(link)


def _outward_links(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return [entry.path for entry in entries if entry.is_symlink() and "/" in os.readlink(entry.path)]
    except OSError:
        return []

"""Find the folders that the programs on PATH need, so that they can be read without the rest of home."""

import os
from collections.abc import Callable, Iterator, Mapping

from sandbox.util.pathnames import Trace, trace, within

# Version managers keep programs apart from the shims on PATH. For each: the variable that relocates it,
# its default folders under home, and the parts that hold programs. Caches and credentials are left out.
_VERSION_MANAGERS = (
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
MANAGER_VARIABLES = tuple(variable for variable, _, _ in _VERSION_MANAGERS)
HOME_VARIABLES = (
    "JAVA_HOME",
    "GOROOT",
    "DOTNET_ROOT",
    "MAVEN_HOME",
    "GRADLE_HOME",
    "CONDA_PREFIX",
    "VIRTUAL_ENV",
)
# What an installed program needs beside its `bin`. The parent itself is not granted: it may be a project.
_BESIDE_BIN = ("bin", "include", "lib", "lib64", "libexec", "pyvenv.cfg", "share", "ssl")
# A file that marks a folder as one whole distribution: a JDK, Go, conda, Maven, .NET.
_DISTRIBUTION_MARKERS = ("lib/jrt-fs.jar", "pkg/tool", "conda-meta", "bin/m2.conf", "host/fxr")
# Folders under home that many programs share. They hold credentials, so none is granted whole.
_SHARED_FOLDERS = (
    ".local",
    ".local/share",
    ".local/state",
    ".config",
    ".cache",
    ".cargo",
    "Library",
    "Downloads",
)


def toolchain_paths(
    environ: Mapping[str, str], home: str, is_untrusted: Callable[[str], bool]
) -> Iterator[Trace]:
    """The paths to grant read-only. An empty `real` means that only the symlinks are needed.

    No symlink is followed and no installation is inferred at an untrusted path. Otherwise a sandbox could
    plant a link to ~/.ssh in a PATH folder of the workspace, and the next run would mount it.
    """
    shared = {f"{home}/{name}" for name in _SHARED_FOLDERS}

    def is_shared(folder: str) -> bool:
        return within(home, folder) or folder in shared or folder.count("/") < 2

    def grantable(path: str) -> Iterator[Trace]:
        if os.path.isabs(path) and os.path.exists(path):
            resolved = trace(path)
            if not is_shared(resolved.real) and not any(is_untrusted(link) for link, _ in resolved.links):
                yield resolved

    def installation_paths(prefix: str) -> Iterator[Trace]:
        if prefix == f"{home}/.local":
            # Where `pip install --user` and `npm -g` put a program's code.
            yield from grantable(f"{prefix}/lib")
        elif not is_shared(prefix) and not is_untrusted(prefix):
            is_distribution = any(os.path.exists(f"{prefix}/{marker}") for marker in _DISTRIBUTION_MARKERS)
            for path in [prefix] if is_distribution else [f"{prefix}/{name}" for name in _BESIDE_BIN]:
                yield from grantable(path)

    def program_paths(path: str, depth: int = 0) -> Iterator[Trace]:
        for resolved in grantable(path):
            if os.path.isfile(resolved.real) and os.access(resolved.real, os.X_OK):
                yield resolved
                folder = os.path.dirname(resolved.real)
                before, marker, _ = resolved.real.partition("/lib/node_modules/")
                if marker:
                    yield from grantable(before + marker)
                elif os.path.basename(folder) == "bin":
                    yield from installation_paths(os.path.dirname(folder))
                    # A tool in a virtual environment needs that environment's interpreter.
                    if depth == 0:
                        yield from program_paths(f"{folder}/python", 1)

    for variable, defaults, parts in _VERSION_MANAGERS:
        for root in [environ[variable]] if variable in environ else [f"{home}/{name}" for name in defaults]:
            if os.path.isdir(root):
                for part in parts:
                    yield from grantable(f"{root}/{part}")
    for variable in HOME_VARIABLES:
        for resolved in grantable(environ.get(variable, "")):
            yield Trace("", resolved.links)
            yield from installation_paths(resolved.real)
    for entry in dict.fromkeys(environ.get("PATH", "").split(":")):
        for resolved in grantable(entry):
            yield resolved
            if not is_untrusted(resolved.real) and not resolved.real.startswith("/usr/"):
                if os.path.basename(resolved.real) == "bin":
                    yield from installation_paths(os.path.dirname(resolved.real))
                for link in _outward_links(resolved.real):
                    yield from program_paths(link)


def _outward_links(folder: str) -> list[str]:
    """The symlinks in `folder` that may lead out of it."""
    try:
        with os.scandir(folder) as entries:
            return [entry.path for entry in entries if entry.is_symlink() and "/" in os.readlink(entry.path)]
    except OSError:
        return []

"""Keeps this program from importing a module that a sandbox has planted.

`sys.path` often has the workspace: as the script's folder, through PYTHONPATH, or through a project's editable
install. We import many modules late, and libraries probe for optional ones. So whatever is imported on our
behalf is looked for only where packages are installed. The calling program's own imports are left alone.

This file is imported first, so it uses only modules that are built into the interpreter.
"""

import sys
from _frozen_importlib_external import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import FrameType, ModuleType

_OWN_PACKAGES = ("sandbox", "sandbox_first_proxy", "sandbox_first_agent")
# A library may add a folder of its own below one of these, as Ray does.
_PACKAGE_FOLDERS = ("/site-packages/", "/dist-packages/", ".whl/")
_LIBRARY_FOLDERS = tuple(
    f"{prefix}/{sys.platlibdir}/python" for prefix in (sys.base_prefix, sys.base_exec_prefix)
)
_is_installed: dict[str, bool] = {}
_ROOT = __file__.rsplit("/", 3)[0]
_BOOT = "import sys; sys.path.append(sys.argv.pop(1)); import sandbox.util.imports as i; sys.path.pop(); i.add_site(); "


class InstalledOnlyFinder:
    """Goes before Python's own path finder."""

    @classmethod
    def find_spec(
        cls, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if path is not None:  # A submodule is found in its own package.
            return None
        installed = installed_folders()
        others = [folder for folder in sys.path if folder not in installed]
        if not (others and PathFinder.find_spec(name, others)):
            return None
        if not (name in _OWN_PACKAGES or _is_for_us(sys._getframe(1), installed)):
            return None
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            if spec := finder.find_spec(name, installed if finder is PathFinder else None):
                return spec
        raise ModuleNotFoundError(f"No installed module named {name!r}", name=name)


def install() -> None:
    if PathFinder in sys.meta_path and InstalledOnlyFinder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), InstalledOnlyFinder)


def python_arguments(code: str) -> list[str]:
    """The arguments for a fresh Python that runs `code`, and ignores its working folder and PYTHONPATH."""
    return ["-IS", "-X", "utf8", "-c", _BOOT + code, _ROOT]


def add_site() -> None:
    """Do what -S left out. Importing `sitecustomize` then counts as done on our behalf."""
    import site

    install()
    site.main()
    if _ROOT not in sys.path and not _is_checkout():  # As after `pip install --user`, which -I leaves out.
        sys.path.append(_ROOT)


def installed_folders() -> list[str]:
    for folder in sys.path:
        if isinstance(folder, str) and folder not in _is_installed:
            _is_installed[folder] = (
                folder.startswith(_LIBRARY_FOLDERS)
                or (
                    any(part in f"{folder}/" for part in _PACKAGE_FOLDERS)
                    and not _is_from_the_variable(folder)
                )
                or (folder == _ROOT and not _is_checkout())
            )
    return [folder for folder in sys.path if isinstance(folder, str) and _is_installed.get(folder)]


def _is_from_the_variable(folder: str) -> bool:
    """A project's folder on PYTHONPATH may have any name. It counts only if we were deployed that way, as by Bazel."""
    if sys.flags.ignore_environment or folder.startswith(f"{sys.prefix}/"):
        return False
    import os

    named = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(":") if entry]
    return folder in named and (_ROOT not in named or _is_checkout())


def _is_checkout() -> bool:
    """A sandbox may be able to write the top of a source checkout."""
    import posix

    return posix.access(f"{_ROOT}/pyproject.toml", posix.F_OK)


def _is_for_us(frame: "FrameType | None", installed: list[str]) -> bool:
    """Whether our code is on the stack, with only installed code between it and the import."""
    while frame:
        names = frame.f_globals
        module = getattr(names.get("__spec__"), "name", None) or names.get("__name__") or ""
        if module.partition(".")[0] in _OWN_PACKAGES:
            return True
        is_callers = module == "__main__" or not (names.get("__file__") or installed[0]).startswith(
            tuple(installed)
        )
        # An entry point may belong to an editable install. The code that loads it checks where it comes from.
        if is_callers or module == "importlib.metadata":
            return False
        frame = frame.f_back
    return False

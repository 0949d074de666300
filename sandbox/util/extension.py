"""pydantic-core's compiled module, without its package, which adds type declarations and takes ten times as long."""

import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any

_NAME = "pydantic_core._pydantic_core"


def _load() -> Any:
    package: Any = find_spec("pydantic_core")
    spec: Any = PathFinder.find_spec(_NAME, package.submodule_search_locations)
    spec.loader.exec_module(module := module_from_spec(spec))
    sys.modules.pop(_NAME, None)  # If it were listed there, a later import would not set it on its package.
    return module


pydantic_extension: Any = sys.modules.get(_NAME) or _load()

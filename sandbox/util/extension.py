"""pydantic-core's compiled module, without its package, which adds type declarations and takes ten times as long."""

import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any

_NAME = "pydantic_core._pydantic_core"

if _NAME not in sys.modules:
    _package: Any = find_spec("pydantic_core")
    _spec: Any = PathFinder.find_spec(_NAME, _package.submodule_search_locations)
    _spec.loader.exec_module(sys.modules.setdefault(_NAME, module_from_spec(_spec)))

pydantic_extension: Any = sys.modules[_NAME]

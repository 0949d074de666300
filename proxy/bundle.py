"""The code of all the proxy's modules in one file, which its image's build writes by running this module.

On some storage drivers, finding 400 modules one by one takes as long as starting the container. The usual base
images also have no byte code for the standard library.
"""

import marshal
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from types import CodeType

_FILE = f"{__file__}.modules"
_modules: dict[str, tuple[str, CodeType]] = {}


class _BundleLoader(SourceFileLoader):
    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _modules:
            return None
        return spec_from_file_location(name, _modules[name][0], loader=cls(name, _modules[name][0]))

    def get_code(self, fullname: str) -> CodeType:
        return _modules.pop(fullname)[1]


def install() -> None:
    with open(_FILE, "rb") as file:
        _modules.update(marshal.loads(file.read()))
    sys.meta_path.insert(0, _BundleLoader)


if __name__ == "__main__":
    import_module(f"{__package__}.main")
    loaders = [getattr(module, "__loader__", None) for module in list(sys.modules.values())]
    with open(_FILE, "wb") as output:
        found = (each for each in loaders if type(each) is SourceFileLoader)
        marshal.dump({each.name: (each.path, each.get_code(each.name)) for each in found}, output)

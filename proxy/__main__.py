"""The entry point in the proxy's container."""

import gc
import sys

from . import bundle

gc.disable()  # Imports make many objects and no garbage. `main` enables it again.
bundle.install()

from .main import serve_in_container  # noqa: E402

serve_in_container(with_addons="addons" in sys.argv[1:])

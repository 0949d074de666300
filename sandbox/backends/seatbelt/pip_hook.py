"""A sandbox's `sitecustomize`, which makes pip verify certificates itself, against the run's CA.

From 24.2 on, pip asks trustd, unless its `truststore` cannot be imported. PIP_USE_DEPRECATED=legacy-certs would
do too, but an older pip, such as Apple's, refuses to start with it. Every version of Python must parse this file.
"""

import os
import sys

if __name__ == "sitecustomize":
    if "pip" in " ".join(getattr(sys, "orig_argv", ())):
        sys.modules["pip._vendor.truststore"] = None  # type: ignore[assignment]
    # This file shadows the installation's own, which Homebrew's Python needs.
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError:
        sys.modules[__name__] = this

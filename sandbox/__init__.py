"""Run untrusted commands in an OS sandbox. The names here are the whole public library."""

import sys as _sys

from sandbox.util.version import VERSION as _VERSION

# With -IS nothing untrusted is on sys.path until `imports.add_site`, which a warm start never comes to.
if not (_sys.flags.isolated and _sys.flags.no_site):
    from sandbox.util import imports as _imports

    _imports.install()

# The `sandbox` command imports this file on every start, so the public names are imported on first use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandbox.backends.base import ImageInfo as ImageInfo
    from sandbox.egress.blocked import Blocked as Blocked
    from sandbox.policy.layers import load_policy as load_policy
    from sandbox.policy.models import Policy as Policy
    from sandbox.review.changes import Changes as Changes
    from sandbox.runtime.api import Sandbox as Sandbox
    from sandbox.runtime.async_api import AsyncProcess as AsyncProcess
    from sandbox.runtime.async_api import AsyncSandbox as AsyncSandbox
    from sandbox.runtime.process import Process as Process
    from sandbox.runtime.process import Result as Result
    from sandbox.util.errors import PolicyError as PolicyError
    from sandbox.util.errors import SandboxError as SandboxError

__version__ = _VERSION

_MODULES = {
    "AsyncProcess": "runtime.async_api",
    "AsyncSandbox": "runtime.async_api",
    "Blocked": "egress.blocked",
    "Changes": "review.changes",
    "ImageInfo": "backends.base",
    "Policy": "policy.models",
    "PolicyError": "util.errors",
    "Process": "runtime.process",
    "Result": "runtime.process",
    "Sandbox": "runtime.api",
    "SandboxError": "util.errors",
    "load_policy": "policy.layers",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'sandbox' has no attribute {name!r}")
    from importlib import import_module

    from sandbox.util.errors import require_supported_system

    require_supported_system()
    return getattr(import_module(f"sandbox.{_MODULES[name]}"), name)

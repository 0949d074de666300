"""Run untrusted commands in an OS sandbox. The names here are the whole public library."""

# The `sandbox` command imports this file on every start, so it imports nothing until it is asked.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandbox.egress.refusals import Blocked as Blocked
    from sandbox.errors import PolicyError as PolicyError
    from sandbox.errors import SandboxError as SandboxError
    from sandbox.policy.layers import load_policy as load_policy
    from sandbox.policy.models import Policy as Policy
    from sandbox.review.changes import Changes as Changes
    from sandbox.run.asynchronous import AsyncProcess as AsyncProcess
    from sandbox.run.asynchronous import AsyncSandbox as AsyncSandbox
    from sandbox.run.library import Sandbox as Sandbox
    from sandbox.run.process import Process as Process
    from sandbox.run.process import Result as Result

__version__ = "0.1.0"

_HOMES = {
    "AsyncProcess": "run.asynchronous",
    "AsyncSandbox": "run.asynchronous",
    "Blocked": "egress.refusals",
    "Changes": "review.changes",
    "Policy": "policy.models",
    "PolicyError": "errors",
    "Process": "run.process",
    "Result": "run.process",
    "Sandbox": "run.library",
    "SandboxError": "errors",
    "load_policy": "policy.layers",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'sandbox' has no attribute {name!r}")
    from importlib import import_module

    from sandbox.errors import require_supported_system

    require_supported_system()
    return getattr(import_module(f"sandbox.{_HOMES[name]}"), name)

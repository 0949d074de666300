"""The exception types. Each message names the cause and, where possible, adds a hint on how to fix it."""

import sys

FAILED = 125  # The exit status for any failure of ours, as opposed to the command's.
TIMED_OUT = 124


class SandboxError(Exception):
    """The sandbox failed, or could not be set up as the policy asks."""


class PolicyError(SandboxError, ValueError):
    """A setting is malformed, contradicts another, or is not permitted."""


class UnavailableError(SandboxError):
    """A backend cannot work on this machine. Nothing has run, so another may be tried."""


class AuditLogError(SandboxError):
    """An event could not be logged. The caller must fail closed, and not do what the event describes."""


def require_supported_system() -> None:
    if sys.platform not in ("linux", "darwin"):
        raise UnavailableError(
            "this runs on Linux and macOS. On Windows, install it inside WSL2 (start with `wsl --install`)"
        )


def exit_status(code: int, timed_out: bool) -> int:
    """The status that a shell would show. `code` is negative for a signal."""
    return TIMED_OUT if timed_out else 128 - code if code < 0 else code

"""Which backends to try, in order, and their lazy import. There is no backend that runs unconfined."""

import sys
from importlib import import_module

from sandbox.backends.base import Backend
from sandbox.util.errors import UnavailableError

NATIVE = "seatbelt" if sys.platform == "darwin" else "bubblewrap"


def candidates(setting: str, image: str | None) -> list[str]:
    if setting != "auto":
        return [setting]
    return ["docker"] if image else [NATIVE, "docker"]


def load(name: str) -> type[Backend]:
    if name in ("bubblewrap", "gvisor") and sys.platform != "linux":
        raise UnavailableError(f"{name} needs Linux")
    backend: type[Backend] = getattr(import_module(f"sandbox.backends.{name}.backend"), name.title())
    return backend

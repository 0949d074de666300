"""The model behind the agent. The rest of the agent knows only the `Model` protocol and the stored items."""

from .client import ModelClient
from .protocol import ContextFull, Model, ModelError, ModelRequest, PolicyBlock, Reply
from .server import check_key_stays_out, server_url, without_credentials

__all__ = [
    "ContextFull",
    "Model",
    "ModelClient",
    "ModelError",
    "ModelRequest",
    "PolicyBlock",
    "Reply",
    "check_key_stays_out",
    "server_url",
    "without_credentials",
]

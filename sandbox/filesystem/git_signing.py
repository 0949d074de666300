"""Tells whether git can sign in a sandbox, which never gets a private key unless the user grants it."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress

from sandbox.filesystem.git_sources import GitSources
from sandbox.filesystem.user_settings import SettingsSource
from sandbox.util.errors import PolicyError

_PUBLIC_KEY = r"(?:ssh|ecdsa|sk)-[\w@.-]+ AAAA[A-Za-z0-9+/=]+"


def agent_socket(source: SettingsSource) -> str | None:
    """The real path of the user's ssh-agent socket, if it is granted."""
    if not (named := source.environ.get("SSH_AUTH_SOCK")):
        return None
    mount = source.mounts.at(os.path.realpath(named))
    return mount.path if mount and (mount.role, mount.access) == ("socket", "read") else None


def ssh_key(sources: GitSources, value: str) -> str | None:
    """What `user.signingKey` must be in the sandbox, or None if it names no SSH key that is usable there."""
    if value.startswith(("key::", "ssh-")):
        return value if re.match(_PUBLIC_KEY, value.removeprefix("key::")) else None
    path = os.path.join(sources.source.workspace, sources.path(value))
    if os.path.isfile(path) and sources.is_visible(path):
        return path
    for candidate in (f"{path}.pub", path):
        with suppress(PolicyError):
            text = (sources.source.read(candidate) or b"").decode("utf-8-sig", "replace")
            # The setting may name the private key, so nothing but a public key is taken from the file.
            if public := re.match(_PUBLIC_KEY, text.lstrip()):
                return f"key::{public[0]}"
    return None


def can_sign(sources: GitSources, config: Mapping[str, str]) -> bool:
    source = sources.source
    if config.get("gpg.format") != "ssh":
        return source.mounts.is_writable(os.path.realpath(f"{source.home}/.gnupg"))
    if "user.signingkey" not in config:
        return "gpg.ssh.defaultkeycommand" in config and bool(agent_socket(source))
    if not (key := ssh_key(sources, config["user.signingkey"])):
        return False
    private = key.removesuffix(".pub")
    has_private_key = os.path.isabs(private) and os.path.isfile(private) and sources.is_visible(private)
    return has_private_key or bool(agent_socket(source))

"""Has the proxy hold the credentials in the user's settings, each for its own registry, and leaves placeholders."""

import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from sandbox.discovery.findings import Findings
from sandbox.discovery.registry_settings import URL_KINDS, Registry, ToolSetting, endpoint
from sandbox.discovery.remote_urls import MIN_TOKEN_LENGTH
from sandbox.filesystem import environment
from sandbox.filesystem.package_tools import squash
from sandbox.policy import hostnames, secret_names
from sandbox.policy.matcher import flag, host_rule, is_host_loopback
from sandbox.policy.rules import SCHEME_PORTS, WEB_PORTS, parse_rule

# The proxy redacts a secret from what is downloaded, where a shorter one would match by chance.
_MIN_LENGTH = 6
_USER_KEYS = ("username", "user", "login")
_USERINFO = r"(?i)\b(https?)://([^\s/]*)@([^\s/,|?#]+)"

Endpoint = tuple[str, int]


class Logins:
    def __init__(
        self,
        findings: Findings,
        registries: Sequence[Registry],
        is_permitted: Callable[[Mapping[str, Any]], bool],
    ) -> None:
        self.findings, self.registries, self.is_permitted = findings, registries, is_permitted
        self.policy, self.environ = findings.source.policy, findings.source.environ
        self.given = {*environment.requested_variables(self.policy.env, self.environ), *self.policy.secrets}
        self.names: set[str] = set()
        self.placeholders: set[str] = set()
        self.origins: set[str] = set()  # Those that have one.

    def hold_all(self, settings: Sequence[ToolSetting]) -> None:
        for setting in settings:
            kind, before = setting.tool.kind(setting.path), setting.holder[setting.slot]
            with suppress(ValueError):  # The copy leaves it out, and says so.
                if kind == "credentials" or re.fullmatch(setting.tool.host_key, setting.path[-1]):
                    self.hold_credential(setting, _user_beside(setting, settings))
                elif kind in URL_KINDS:
                    self.hold_in_urls(setting)
            if setting.holder[setting.slot] != before:
                self.origins.add(setting.origin)

    def hold_in_urls(self, setting: ToolSetting) -> None:
        def held(url: re.Match[str]) -> str:
            with suppress(ValueError):
                wanted = endpoint(url[1], self.expand(setting, url[3]))
                login = _from_url(self.expand(setting, url[2]))
                if ":" in login or len(login) >= MIN_TOKEN_LENGTH:
                    named = [each for each in self.registries if (each.host, each.port) == wanted]
                    return f"{url[1]}://{self.hold(login, self.safe(named), is_login=True)}@{url[3]}"
            return url[0]

        is_variable = re.fullmatch(setting.tool.reference, setting.value)
        text = self.expand(setting, setting.value) if is_variable else setting.value
        if (changed := re.sub(_USERINFO, held, text)) != text:
            setting.holder[setting.slot] = changed

    def hold_credential(self, setting: ToolSetting, user: ToolSetting | None) -> None:
        tool, key = setting.tool, setting.path[-1]
        if squash(key).endswith(_USER_KEYS):  # It goes with its password.
            return
        value, endpoints = self.expand(setting, setting.value), self.endpoints(setting)
        if re.search(tool.encrypted, value):
            return
        form = next((form for end, form in tool.forms.items() if re.search(f"(?i)(?:{end})$", key)), "")
        is_encoded = "base64" in form and ":" not in value
        if is_encoded:
            value = b64decode(f"{value}==").decode()
        value = _from_url(value) if form == "URL login" else value
        if user and not self.is_given(user):
            login = f"{self.expand(user, user.value)}:{value}"
            user.holder[user.slot], text = self.hold(login, endpoints, is_login=True).split(":")
        else:
            text = self.hold(value, endpoints, is_login="login" in form)
        setting.holder[setting.slot] = text = b64encode(text.encode()).decode() if is_encoded else text
        self.placeholders.add(text)

    def hold(self, value: str, endpoints: Sequence[Endpoint], *, is_login: bool) -> str:
        """Returns the placeholder. Raises ValueError if the proxy cannot hold it."""
        # Credential theft: where two hosts answer to a name, one of them is not the token's.
        if len({host for host, _ in endpoints}) != 1:
            raise ValueError
        if len(value) < _MIN_LENGTH or value != value.strip() or not value.isprintable():
            raise ValueError
        hosts = tuple(dict.fromkeys(hostnames.join_authority(*each) for each in endpoints))
        start = secret_names.REGISTRY_LOGIN if is_login and ":" in value else secret_names.REGISTRY_TOKEN
        name = first = start + re.sub(r"\W", "_", endpoints[0][0].upper())
        number = 1
        while self.findings.secrets.get(name, (value, hosts)) != (value, hosts):
            name = f"{first}_{(number := number + 1)}"
        if not self.is_permitted({"secrets": {name: hosts}}):
            raise ValueError
        placeholder = self.findings.hold(name, value, hosts)
        self.names.add(name)
        self.placeholders |= {placeholder, *placeholder.split(":")}
        return placeholder

    def endpoints(self, setting: ToolSetting) -> list[Endpoint]:
        """Where a credential may go."""
        tool = setting.tool
        if (place := _place(setting)) is None:
            named = [
                each
                for each in self.registries
                if setting.name is not None and (each.tool.family, each.name) == (tool.family, setting.name)
            ]
            return self.safe([each for each in named if each.origin == setting.origin] or named)
        host, ports = place
        # A .netrc has logins for much else, such as git.
        is_netrc = tool.format == "netrc"
        found = self.safe(
            [
                each
                for each in self.registries
                if each.host == host
                and (not ports or each.port in ports)
                and ("~/.netrc" in each.tool.logins or not is_netrc)
            ]
        )
        return found if found or is_netrc else self.allowed_for_downloads(setting, host, ports)

    def allowed_for_downloads(self, setting: ToolSetting, host: str, ports: Sequence[int]) -> list[Endpoint]:
        """A login does not make its host a registry, since it may be for publishing. The user's own rule does."""
        found = [
            (host, port)
            for rule in map(parse_rule, self.policy.network.allow)
            if rule.host == host and rule.methods and set(rule.methods) <= {"GET", "HEAD"}
            for port in rule.allowed_ports
            if not ports or port in ports
        ]
        if not found and all(each.host != host for each in self.registries):
            rule = f"GET,HEAD {host_rule(host, ports[-1] if ports else None)}"
            self.findings.settings.hints[rf"(?<![\w.-]){re.escape(host)}\b"] = (
                f"{setting.origin} has a login for {host}, but your settings name no registry there\n"
                f"to download from it with that login: {flag('allow', rule)}"
            )
        return found

    def safe(self, registries: Sequence[Registry]) -> list[Endpoint]:
        """The proxy sends no secret over a network in plain text."""
        network = self.policy.network
        return [
            (each.host, each.port)
            for each in registries
            if each.scheme == "https"
            or is_host_loopback(each.host, each.port, network.resolve, network.ports)
        ]

    def is_given(self, setting: ToolSetting) -> bool:
        return any(each["name"] in self.given for each in re.finditer(setting.tool.reference, setting.value))

    def expand(self, setting: ToolSetting, text: str) -> str:
        """Raises ValueError if a variable is unset, or if the user has passed it, so that the tool gets it anyway."""

        def value(found: re.Match[str]) -> str:
            text = self.environ.get(found["name"]) or re.sub(r"^\?|^:?-", "", found["default"] or "")
            if found["name"] in self.given or not text:
                raise ValueError
            return text

        return re.sub(setting.tool.reference, value, text).strip()


def _place(setting: ToolSetting) -> tuple[str, Sequence[int]] | None:
    """The host that is written with a credential, and its ports. With no ports, it is for any."""
    tool, text = setting.tool, re.sub(r":_\w+$", "", " ".join(setting.path))
    if spelt := re.fullmatch(tool.host_key, setting.path[-1]):
        text = spelt[1].replace("___", "-").replace("__", ".").lower()
    elif tool.host_beside:
        text = setting.beside(tool.host_beside)
    elif "//" not in text:
        return None
    if not (url := re.search(r"(https?)?:?//([^/\s]+)", text)):
        return hostnames.normalise(hostnames.split_authority(text)[0]), ()
    host, port = hostnames.split_authority(url[2])
    return hostnames.normalise(host), [port] if port else [SCHEME_PORTS[url[1]]] if url[1] else WEB_PORTS


def _user_beside(credential: ToolSetting, settings: Sequence[ToolSetting]) -> ToolSetting | None:
    if not (found := re.fullmatch(r"(.*)(?:password|token)", squash(credential.path[-1]))):
        return None
    keys = [found[1] + end for end in _USER_KEYS]
    beside = (each for each in settings if each.holder is credential.holder and each.tool is credential.tool)
    return next((each for each in beside if squash(each.path[-1]) in keys), None)


def _from_url(userinfo: str) -> str:
    return unquote(userinfo, errors="strict")

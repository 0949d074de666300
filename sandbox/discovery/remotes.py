"""Finds the repository's remotes, for `network.remotes`, and grants what fetching and pushing take."""

import os
import re
import shlex
from collections.abc import Iterable
from itertools import chain, count

from sandbox.discovery import remote_urls
from sandbox.discovery.findings import Findings
from sandbox.discovery.git_logins import GitLogins, Login
from sandbox.discovery.own_remotes import RemoteSettings
from sandbox.discovery.remote_urls import Address, Use
from sandbox.discovery.ssh_hosts import SshConfig, SshHost
from sandbox.filesystem import git_signing, gitconfig, user_git
from sandbox.filesystem.git_sources import GitSources
from sandbox.filesystem.protected import is_socket
from sandbox.policy.hostnames import join_authority
from sandbox.policy.matcher import is_host_loopback
from sandbox.policy.rules import WEB_PORTS, Rule
from sandbox.util.errors import PolicyError
from sandbox.util.text import listing, printable

_KNOWN_HOSTS = "known_hosts"


def find(findings: Findings) -> None:
    sources = GitSources(findings.source)
    try:
        settings = RemoteSettings(sources)
    except PolicyError as error:
        has_dot_git = os.path.lexists(f"{findings.source.workspace}/.git")
        (findings.settings.warnings if has_dot_git else findings.notices).append(
            f"no git remote is allowed: {error}"
        )
        return
    _Remotes(findings, sources, settings).grant_all()


class _Remotes:
    def __init__(self, findings: Findings, sources: GitSources, settings: RemoteSettings) -> None:
        self.findings, self.sources, self.settings = findings, sources, settings
        self.warnings, self.files = findings.settings.warnings, findings.settings.git_files
        self.logins = GitLogins(findings.source, [s for s in settings.own if s.key.startswith("credential.")])
        commands = (setting.value for setting in settings.own[::-1] if setting.key == "core.sshcommand")
        self.ssh = SshConfig(sources, self.read, sources.environ.get("GIT_SSH_COMMAND") or next(commands, ""))
        self.allowed: list[str] = []  # Regular expressions for output about a remote that is allowed.
        self.variables: dict[tuple[str, str], str] = {}  # By the host and the secret.

    def grant_all(self) -> None:
        own, every = remote_urls.uses(self.settings.own), remote_urls.uses(self.settings.all)
        self.name_suspects([use for use in every if use not in own])
        if not every:
            self.findings.notices.append("no git remote is allowed: the repository has none")
        purposes: dict[tuple[str, str], list[str]] = {}
        for remote, url, purpose in own:
            purposes.setdefault((remote, url), []).append(purpose)
        for (remote, url), each in purposes.items():
            name = printable(remote)
            try:
                if not (address := remote_urls.parse(url)):
                    self.hint_at_path(name, url)
                elif address.scheme == "ssh":
                    self.grant_ssh(name, address)
                else:
                    self.grant_web(name, address, each)
            except ValueError as error:
                self.warnings.append(f"the git remote {name} is not allowed: {error}")
        if user_git.SSH_CONFIG in self.files:
            self.add_to(user_git.SSH_CONFIG, ["Host *", "Include ~/.ssh/config"])
        self.warnings += self.logins.problems
        about_none = "".join(f"(?!(?s:.*)(?i:{pattern}))" for pattern in self.allowed)
        self.findings.settings.hints[rf"\A{about_none}(?s:.*)({user_git.NO_CONNECTION})"] = (
            "the git profile allows only your own remotes of this repository, as they were when the sandbox started"
        )

    def name_suspects(self, uses: list[Use]) -> None:
        cure = f"sandbox trust {shlex.join(dict.fromkeys(self.settings.suspect.values()))}"
        if names := list(dict.fromkeys(printable(use.remote) for use in uses)):
            self.warnings.append(
                f"not allowed, since a run could have added or changed it: the git remote {listing(names, '')}\n"
                f"if `git remote -v` shows only your own: {cure}"
            )
        elif keys := list(dict.fromkeys(s.key.rpartition(".")[2] for s in self.settings.suspect)):
            self.warnings.append(
                f"the git profile left out settings that a run could have made: {listing(keys, '')}\n"
                f"if they are yours: {cure}"
            )

    def allow(self, name: str, shown_as: str, **network: list[str]) -> None:
        """`shown_as` is how git's errors name the remote, but for its port."""
        self.allowed.append(re.escape(shown_as).replace("/", r"(:\d+)?/", 1) + "[/' :]")
        self.findings.grant(f"the git remote {name}", {"network": network})

    def add_to(self, file: str, lines: Iterable[str]) -> None:
        self.files[file] = self.files.get(file, "") + "".join(f"{line}\n" for line in lines)

    def hint(self, failure: str, *, about: str, message: str) -> None:
        """For a failure whose output also has the text `about`."""
        self.findings.settings.hints[rf"\A(?=(?s:.*)(?i:{re.escape(about)}))(?s:.*)({failure})"] = message

    def hint_at_path(self, name: str, url: str) -> None:
        path = os.path.join(self.findings.source.workspace, self.sources.path(url.removeprefix("file://")))
        if os.path.exists(path) and not self.findings.source.mounts.is_writable(os.path.realpath(path)):
            self.hint(
                "does not appear to be a git repository|unpacker error",
                about=os.path.basename(os.path.normpath(path)),
                message=f"the git remote {name} is a local path, which the git profile does not grant\n"
                f"to fetch and push: --write {shlex.quote(os.path.normpath(path))}",
            )

    # HTTPS.

    def grant_web(self, name: str, address: Address, purposes: list[str]) -> None:
        rules = [str(rule) for purpose in purposes for rule in remote_urls.web_rules(address, purpose)]
        self.allow(name, f"{address.host}{address.path}", allow=rules)
        network = self.findings.source.policy.network
        is_local = is_host_loopback(address.host, address.web_port, network.resolve, network.ports)
        if address.scheme == "http" and not is_local:
            problem = "uses plain HTTP, over which no login is sent\ngive it an HTTPS URL outside"
        elif login := self.logins.find(address):
            self.hold(name, address, login, rules)
            problem = f"has refused your stored login\nto renew it, run outside: git push --dry-run {shlex.quote(name)}"
        else:
            problem = (
                "needs a login, and neither ~/.netrc nor a credential helper in your own git config gave one\n"
                "set credential.helper with `git config --global`, then log in outside: "
                f"git push --dry-run {shlex.quote(name)}"
            )
        self.hint(user_git.NO_LOGIN, about=address.host, message=f"the git remote {name} {problem}")

    def hold(self, name: str, address: Address, login: Login, rules: list[str]) -> None:
        """The proxy gets the secret, and git in the sandbox a helper that answers with its placeholder."""
        if not "".join(login).isprintable() or login.secret != login.secret.strip():
            self.warnings.append(
                f"the login of the git remote {name} has a control character or a stray space"
            )
            return
        files = (
            s.files[-1]
            for s in self.settings.all
            if s.is_seen_inside and f"{address.login}@" in s.key + s.value
        )
        if login.secret in (address.user, address.password) and (file := next(files, None)):
            self.warnings.append(
                f"the sandbox can read the login of the git remote {name}, in {file}\n"
                "to keep it outside, take it out of the URL and give it to a credential helper"
            )
        host, scopes = join_authority(address.host, address.web_port), self.findings.scopes
        stem = "GIT_LOGIN_" + re.sub("[^A-Z0-9]", "_", name.upper())
        free = next(n for n in chain([stem], (f"{stem}_{number}" for number in count(2))) if n not in scopes)
        variable = self.variables.setdefault((host, login.secret), free)
        placeholder = self.findings.hold(variable, login.secret, [host])
        scopes.setdefault(variable, []).extend(rules)

        shown = (placeholder, login.password) if login.has_token_as_user else (login.user, placeholder)
        # Git adds the action as a last word. The empty value drops the helpers that the repository names.
        helper = "!" + shlex.join(["printf", r"username=%s\npassword=%s\n", *shown]) + "; :"
        site = f"credential.{address.scheme}://{address.authority}"
        entries = [(f"{site}.usehttppath", "true")]
        entries += ((f"{site}{path}.helper", value) for path in address.paths for value in ("", helper))
        self.add_to(user_git.REMOTES_CONFIG, [gitconfig.render(entries)])

    # SSH.

    def grant_ssh(self, name: str, address: Address) -> None:
        host = self.ssh.resolve(address)
        if host.proxy:
            raise ValueError(
                f"your ssh config reaches {address.host} by {host.proxy}, which the sandbox does not follow\n"
                "use an HTTPS URL, or fetch and push outside"
            )
        rule = Rule(host.host, host.port)
        # The proxy passes nothing but HTTP on a web port, unless it is a tunnel.
        self.allow(name, host.host, allow=[str(rule)], tunnel=[str(rule)] * (host.port in WEB_PORTS))
        self.allowed.append("Connection (closed|reset) by")  # That names only the proxy's address.
        agent = host.agent if os.path.isabs(host.agent) and is_socket(os.path.realpath(host.agent)) else None
        if agent:
            self.findings.grant(f"the git remote {name}", {"filesystem": {"sockets": [agent]}})
        self.add_to(_KNOWN_HOSTS, host.known_hosts)
        self.add_to(user_git.SSH_CONFIG, [f"Host {address.host}", *self.ssh_settings(host, agent)])

        key = shlex.quote(host.identity_files[0]) if host.identity_files else "KEY"
        problem = (
            f"your ssh-agent has no key that {host.host} accepts\nto add one, run outside: ssh-add {key}"
        )
        if not agent:
            problem = (
                "your private keys stay outside, and no ssh-agent is running\n"
                f'to start one, run outside: eval "$(ssh-agent)"; ssh-add {key}'
            )
        self.hint(user_git.NO_SSH_KEY, about=host.host, message=problem)
        problem = "has another key than the one in" if host.known_hosts else "is not in"
        self.hint(
            user_git.UNKNOWN_SSH_HOST,
            about=host.key_name,
            message=f"{rule} {problem} your known hosts\n"
            f"to check its key, run outside: git ls-remote {shlex.quote(name)}",
        )

    def ssh_settings(self, host: SshHost, agent: str | None) -> list[str]:
        lines = [
            *host.settings,
            "BatchMode yes",
            "StrictHostKeyChecking yes",
            "CheckHostIP no",
            "UpdateHostKeys no",
        ]
        lines.append(f'UserKnownHostsFile "{user_git.FOLDER}/{_KNOWN_HOSTS}"')
        if agent and not re.search(r'["%$\\\n]', real := os.path.realpath(agent)):
            lines.append(f'IdentityAgent "{real}"')
        # A public key chooses among the agent's, as someone with two accounts at a forge needs.
        keys = [git_signing.ssh_key(self.sources, file) for file in host.identity_files]
        for key in filter(None, keys):
            if key.startswith("key::"):
                self.add_to(file := f"ssh-key-{len(self.files)}.pub", [key.removeprefix("key::")])
                key = f"{user_git.FOLDER}/{file}"
            lines.append(f'IdentityFile "{key}"')
        return lines + (["IdentitiesOnly yes"] if host.is_identities_only and keys and all(keys) else [])

    def read(self, path: str) -> str:
        try:
            return self.settings.read(path)
        except PolicyError as error:
            self.warnings.append(f"git ran without some of your ssh settings: {error}")
            return ""

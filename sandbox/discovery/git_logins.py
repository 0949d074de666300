"""Finds the login that the user's git would send to an HTTPS remote, without asking a person."""

import os
import re
import shlex
import signal
import string
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple
from urllib.parse import quote

from sandbox.discovery.remote_urls import MIN_TOKEN_LENGTH, Address
from sandbox.filesystem import gitconfig, programs, settings_formats
from sandbox.filesystem.git_sources import Setting
from sandbox.filesystem.user_settings import SettingsSource
from sandbox.util.errors import PolicyError

HELPER_SECONDS = 5
_NO_PROMPTS = {"GIT_TERMINAL_PROMPT": "0", "GIT_ASKPASS": "", "GCM_INTERACTIVE": "never"}


class Login(NamedTuple):
    user: str
    password: str

    @property
    def has_token_as_user(self) -> bool:
        """As in `https://TOKEN@host/` and `https://TOKEN:x-oauth-basic@host/`."""
        return self.password in ("", "x-oauth-basic") and len(self.user) >= MIN_TOKEN_LENGTH

    @property
    def secret(self) -> str:
        return self.user if self.has_token_as_user else self.password


class GitLogins:
    """`settings` are git's under [credential]. No sandbox and no repository may have chosen a helper among them."""

    def __init__(self, source: SettingsSource, settings: Sequence[Setting]) -> None:
        self._source, self._settings = source, settings
        self.problems: list[str] = []
        self._has_timed_out = False

    def find(self, address: Address) -> Login | None:
        in_url = Login(address.user, address.password)
        if in_url.password:
            return in_url
        found = self._from_netrc(address) or self._from_helpers(address) or in_url
        return found if found.secret else None

    def _from_netrc(self, address: Address) -> Login | None:
        """Its `default` entry is left out, which would go to any host."""
        try:
            content = self._source.read(f"{self._source.home}/.netrc") or b""
            entries = settings_formats.parse("netrc", content)["entries"]
        except (PolicyError, ValueError) as error:
            self.problems.append(f"git ran without your .netrc: {error}")
            return None
        for entry in entries:
            login = Login(entry.get("login", address.user), entry.get("password", ""))
            if (
                entry.get("machine", "").lower() == address.host
                and login.secret
                and address.user in ("", login.user)
            ):
                return login
        return None

    def _from_helpers(self, address: Address) -> Login | None:
        if self._has_timed_out or not any(key.endswith(".helper") and value for key, value in self._config):
            return None
        if not (git := programs.find_program("git", self._source.taint, self._source.environ)):
            return None
        user = f"{quote(address.user, safe='')}@" if address.user else ""
        question = f"url={address.scheme}://{user}{address.authority}{address.path}\n\n"
        answer = dict(line.partition("=")[::2] for line in self._ask(git, question).splitlines())
        return Login(answer.get("username", ""), answer["password"]) if "password" in answer else None

    def _ask(self, git: str, question: str) -> str:
        """Git reads no config file and finds no repository. With no terminal, a helper cannot prompt on one."""
        environ = self._environ | _NO_PROMPTS | {"GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull}
        config = [*self._config, ("credential.interactive", "false")]
        environ["GIT_CONFIG_COUNT"] = str(len(config))
        for number, (key, value) in enumerate(config):
            environ |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        with (
            suppress(OSError),
            subprocess.Popen(
                [git, "credential", "fill"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=environ,
                start_new_session=True,
            ) as process,
        ):
            try:
                return os.fsdecode(process.communicate(question.encode(), HELPER_SECONDS)[0])
            except subprocess.TimeoutExpired:
                self._has_timed_out = True
                self.problems.append(
                    f"git ran without a login, since your credential helper gave none within {HELPER_SECONDS} s\n"
                    "to unlock it or log in, run outside: git fetch"
                )
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
        return ""

    @cached_property
    def _environ(self) -> dict[str, str]:
        """Without what leads to a tainted folder, as PATH and PYTHONPATH do once a project is activated."""
        environ, taint = self._source.environ, self._source.taint
        folders = (folder for folder in environ.get("PATH", os.defpath).split(":") if os.path.isabs(folder))
        path = [f for f in folders if not (taint.is_hostile(f) or programs.is_project_environment(f))]
        kept = {
            name: value
            for name, value in environ.items()
            if not name.startswith("GIT_") and not any(map(taint.is_hostile, _paths_in(value)))
        }
        return kept | {"PATH": ":".join(path or programs.SYSTEM_PATH)}

    @cached_property
    def _config(self) -> list[gitconfig.ConfigEntry]:
        return [
            (s.key, s.value)
            for s in self._settings
            if not s.key.endswith(".helper") or self._is_safe(s.value)
        ]

    def _is_safe(self, helper: str) -> bool:
        """Whether no program or file that a helper's command names is one that a sandbox could have written."""
        command = (
            string.Template(helper)
            .safe_substitute(self._source.environ)
            .replace("~/", f"{self._source.home}/")
        )
        files = _paths_in(command)
        with suppress(ValueError):  # A quoted path may hold spaces.
            files += filter(os.path.isabs, shlex.split(command.removeprefix("!")))
        for word in re.findall(r"[\w.+-]+", helper):
            names = (
                f"{folder}/{prefix}{word}"
                for folder in self._environ["PATH"].split(":")
                for prefix in ("", "git-credential-")
            )
            files += filter(os.path.isfile, names)
        hostile = next(filter(self._source.taint.is_hostile, files), None)
        if hostile:
            self.problems.append(
                f"git ran without a credential helper of yours, since a sandbox could have written {hostile}\n"
                f"if that file is yours: sandbox trust {shlex.quote(hostile)}"
            )
        return not hostile


def _paths_in(text: str) -> list[str]:
    """The absolute paths in a list or a command. Each may hold spaces, or end at the first."""
    return [
        *re.findall(r"""(?<![^\s:=!"'(;&|<])/[^\s:"');&|]*""", text),
        *filter(os.path.isabs, text.split(":")),
    ]

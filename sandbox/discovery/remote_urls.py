"""Works out where git connects for a repository's remotes, and which requests that takes. See git-fetch(1)."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import unquote

from sandbox.filesystem.git_sources import Setting
from sandbox.policy import hostnames, urlpaths
from sandbox.policy.rules import SCHEME_PORTS, Rule

# In a URL with no password, anything shorter is a user's name.
MIN_TOKEN_LENGTH = 16
_URL = r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]*)://(?:(?P<login>[^/?#]*)@)?(?P<host>[^/]*)(?P<path>.*)"
_SCP = r"(?:(?P<login>[^/:\[]*)@)?(?P<host>\[[^/\]]*\]|[^/:\[]+):(?P<path>.*)"
_SSH_SCHEMES = ("ssh", "git+ssh", "ssh+git")
_LFS_METHODS = ("GET", "POST", "PUT")
_MAX_PATH_LENGTH = 1000


class Use(NamedTuple):
    """One URL of a remote, and whether it is for `fetch`, `push` or `lfs`."""

    remote: str
    url: str
    purpose: str


@dataclass(frozen=True)
class Address:
    scheme: str  # `http`, `https` or `ssh`.
    host: str  # For SSH it is as written, since it may be an alias.
    port: int | None
    path: str
    login: str = field(repr=False)  # `USER[:PASSWORD]`, as written.

    @property
    def user(self) -> str:
        return unquote(self.login.partition(":")[0])

    @property
    def password(self) -> str:
        return unquote(self.login.partition(":")[2])

    @property
    def authority(self) -> str:
        return hostnames.join_authority(self.host, self.port)

    @property
    def web_port(self) -> int:
        return self.port or SCHEME_PORTS[self.scheme]

    @property
    def paths(self) -> tuple[str, ...]:
        """A forge serves a repository with and without `.git`, and git-lfs always adds that."""
        stem = self.path.removesuffix(".git")
        return (self.path,) if stem.endswith("/") or not stem else (stem, f"{stem}.git")


def uses(settings: Sequence[Setting]) -> list[Use]:
    """As git has them: `insteadOf` rewrites each URL, and `pushInsteadOf` only counts without a `pushurl`."""
    values: dict[str, list[str]] = {}
    for key, value in (setting[:2] for setting in settings):
        values[key] = [*values.get(key, ()), value] if value else []
    rewrites, push_rewrites = (_rewrites(settings, name) for name in ("insteadof", "pushinsteadof"))

    def rewritten(*keys: str) -> list[str]:
        return [_rewrite(url, rewrites) or url for key in keys for url in values.get(key, ())]

    found: list[Use] = []
    for name in dict.fromkeys(key[7:].rpartition(".")[0] for key in values if key.startswith("remote.")):
        key = f"remote.{name}"
        for_push = (_rewrite(url, push_rewrites) for url in values.get(f"{key}.url", ()))
        fetch = rewritten(f"{key}.url")
        push = rewritten(f"{key}.pushurl") or list(filter(None, for_push)) or fetch
        lfs = rewritten("lfs.url", "lfs.pushurl", f"{key}.lfsurl", f"{key}.lfspushurl") if push else []
        for purpose, urls in (("fetch", fetch), ("push", push), ("lfs", lfs)):
            found += (Use(name, url, purpose) for url in urls)
    return list(dict.fromkeys(found))


def _rewrites(settings: Iterable[Setting], name: str) -> list[tuple[str, str]]:
    matches = ((setting.value, re.fullmatch(rf"url\.(.*)\.{name}", setting.key)) for setting in settings)
    return [(prefix, match[1]) for prefix, match in matches if match]


def _rewrite(url: str, rewrites: Iterable[tuple[str, str]]) -> str | None:
    best = max(
        (pair for pair in rewrites if url.startswith(pair[0])), key=lambda pair: len(pair[0]), default=None
    )
    return best and best[1] + url[len(best[0]) :]


def parse(url: str) -> Address | None:
    """None for a local path. Raises ValueError with a reason that quotes nothing, as a URL may hold a password."""
    if not url.isprintable():
        raise ValueError("its URL has a control character")
    if re.match(r"[A-Za-z0-9+.-]+::", url):
        raise ValueError("it needs a remote helper")
    if not (found := re.fullmatch(_URL, url) or re.fullmatch(_SCP, url)):
        return None
    scheme, login, authority = found.groupdict().get("scheme", "ssh"), found["login"] or "", found["host"]
    if scheme == "file":
        return None
    if scheme not in ("http", "https", *_SSH_SCHEMES):
        raise ValueError("it uses neither HTTP, HTTPS nor SSH")
    if bracketed := re.fullmatch(r"\[(?:(.*)@)?([^:]*(?::\d+)?)\]", authority):  # `[git@host:2222]:path`
        login, authority = bracketed[1] or login, bracketed[2]
    try:
        written, port = hostnames.split_authority(authority)
        host = hostnames.normalise(written)
    except ValueError:
        raise ValueError("its URL has no valid host and port") from None
    if scheme in _SSH_SCHEMES:
        return Address("ssh", written.strip("[]"), port, found["path"], login)
    path = found["path"].rstrip("/")
    readings = urlpaths.interpretations(path or "/") if len(path) <= _MAX_PATH_LENGTH else ()
    # In a rule, a `*` or a `..` would stand for other repositories.
    if len(readings) != 1 or "*" in path:
        raise ValueError("its path has `*`, `..` or the like, so no rule can be limited to it")
    return Address(scheme, host, port, path and readings[0], login)


def web_rules(address: Address, purpose: str) -> Iterator[Rule]:
    """The requests of gitprotocol-http(5) and of LFS. A forge's pages and API may lie below the same path."""
    requests: list[tuple[tuple[str, ...], str]] = [(_LFS_METHODS, f"{address.path}/**")]
    if purpose != "lfs":
        service = "git-receive-pack" if purpose == "push" else "git-upload-pack"
        requests = [(("GET",), f"{path}/info/refs") for path in address.paths]
        requests += ((("POST",), f"{path}/{service}") for path in address.paths)
        requests += ((_LFS_METHODS, f"{address.paths[-1]}/{part}/**") for part in ("info/lfs", "gitlab-lfs"))
    return (Rule(address.host, address.web_port, methods, path) for methods, path in requests)

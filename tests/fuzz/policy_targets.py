"""URL paths, host names and rules."""

import re
import socket
from contextlib import suppress
from urllib.parse import unquote

from fuzz.harness import HOST, seed, target

from sandbox.policy import hostnames, urlpaths
from sandbox.policy.matcher import Rules
from sandbox.policy.rules import Rule, parse_rule

_RULES = Rules([f"{HOST}/docs/**"], [f"{HOST}/docs/private/**"])


def text_of(case) -> str:
    return case.payload.decode(errors="surrogateescape")


def resolved(path: str) -> list[str]:
    segments = []
    for segment in path.split("/"):
        if segment == "..":
            del segments[-1:]
        elif segment not in ("", "."):
            segments.append(segment)
    return segments


@target(
    *map(
        seed,
        (
            b"docs/a/./b/../c",
            b"docs/%2e%2E/a;x/..%2fb",
            b"docs//%252e\\\xc3\xa9%00",
            b"docs/private",
            b"docs/a\\..\\b",
            b"docs/a/..;/%252e%252e/b",
            b"docs/..\\a",
        ),
    )
)
def url_path(case):
    path = "/" + text_of(case)[:200]
    normal, found = urlpaths.normalise(path), urlpaths.interpretations(path)
    assert normal.isascii() and normal.startswith("/") and not {".", ".."} & set(normal.split("/"))
    assert not found or found[0] == normal
    if _RULES.request(HOST, 443, "GET", path).allowed:
        for read in (
            path,
            unquote(path),
            unquote(unquote(path)).replace("\\", "/"),
            re.sub(";[^/]*", "", path),
        ):
            assert resolved(read)[:1] == ["docs"] and resolved(read)[1:2] != ["private"]


@target(*map(seed, (b"a/*/c /a/b/c", b"a/** /a", b"**.js /a/b.js", b"a*b*c /abbc/")))
def path_glob(case):
    """A regular expression is the reference, on inputs that are too short for it to backtrack for long."""
    glob, _, path = text_of(case).partition(" ")
    glob, path = "/" + glob[:12], path[:20]

    def reference(glob):
        parts = re.split(r"(\*+)", glob)
        pattern = "".join("[^/]*" if p == "*" else ".*" if "*" in p else re.escape(p) for p in parts)
        return bool(re.fullmatch(pattern, path, re.DOTALL)) or (glob.endswith("/**") and reference(glob[:-3]))

    assert urlpaths.matches(glob, path) == reference(glob)


@target(
    *map(seed, (b"A.test.:80", "bücher.test".encode(), b"[::ffff:192.0.2.1]:22", b"0x7f.1", b"[2001:DB8::1]"))
)
def host_name(case):
    try:
        name, port = hostnames.split_authority(text_of(case))
        host = hostnames.normalise(name)
    except ValueError:
        return
    assert re.fullmatch(r"[a-z0-9_.:-]{1,253}", host) and hostnames.normalise(host) == host
    name, same_port = hostnames.split_authority(hostnames.join_authority(host, port))
    assert (hostnames.normalise(name), same_port) == (host, port)
    if hostnames.is_address(host):
        socket.inet_pton(socket.AF_INET6 if ":" in host else socket.AF_INET, host)
    else:
        with suppress(OSError):
            raise AssertionError(f"the C library reads this name as {socket.inet_aton(host)}")


@target(
    *map(seed, (b"GET, post *.a.test:8080/a/**", b"https://A.test/?q", b"192.0.2.0/24:22/a", b"*")),
    *map(seed, (b"[2001:db8::]/32", b"[::1]:80/%7e/../a", b"192.0.2.1/%38", b"a/%3%38", b"ssh://a.test")),
)
def rule(case):
    try:
        parsed = parse_rule(text_of(case)[:200])
    except ValueError:
        return
    assert parse_rule(str(parsed)) == parsed
    assert parsed.covers(parsed) and parsed.overlaps(parsed)


@target(*map(seed, (b"8", b"24:22/a", b"a/*/%2e%2e/b", b"a b'$(c)")))
def suggested_rule(case):
    """The sandbox chooses the path of a refused request. The rule that is suggested must keep its host."""
    path = urlpaths.normalise("/" + text_of(case)[:200]).replace("*", "%2A")
    host = (HOST, "192.0.2.0", "2001:db8::")[case.options % 3]
    parsed = parse_rule(str(Rule(host, None, ("GET",), path)))
    assert (parsed.host, parsed.port, parsed.methods) == (host, None, ("GET",)) and "*" not in parsed.path

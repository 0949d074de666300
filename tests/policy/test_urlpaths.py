import itertools
import posixpath
import re
from urllib.parse import unquote

import pytest

from sandbox.policy import urlpaths
from sandbox.policy.matcher import Rules


def test_a_path_has_one_normal_form():
    spellings = {
        "": "/",
        "/a/./b/../c": "/a/c",
        "/../a/b/..": "/a/",
        "/%61/%2e%2E/b": "/b",
        "/a%2fb": "/a%2Fb",
        "/%2%65": "/%252e",
        "/é b\n": "/%C3%A9%20b%0A",
    }
    assert {path: urlpaths.normalise(path) for path in spellings} == spellings


@pytest.mark.parametrize(
    "path",
    [
        *("/docs/../admin", "/docs/%2e%2e/admin", "/docs/..%2fadmin", "/docs/..%252fadmin"),
        *("/docs/..%25252fadmin", "/docs/..\\admin", "/docs/..%5cadmin", "/docs/..;x/admin"),
        *("/admin;x", "/admin%3fx", "/admin%23x", "/admin%00/x", "/a/..%00x/admin", "//admin"),
        *("/docs//../admin", "/docs/;/../admin", "/docs/a%2fb/../..%2fadmin", "/docs/a;%2fb/..;/..;/admin"),
    ],
)
def test_each_known_traversal_is_among_a_paths_interpretations(path):
    assert "/admin" in urlpaths.interpretations(path)
    assert "/admin" not in urlpaths.interpretations(path.replace("admin", "other"))


def test_an_allowed_path_stays_in_its_folder_on_every_model_server():
    """The model servers share no code with the matcher. Every path of up to four pieces is tried."""
    servers = [
        lambda path: path,
        unquote,
        lambda path: unquote(unquote(path)),
        lambda path: unquote(path).replace("\\", "/"),
        lambda path: re.sub(";[^/]*", "", unquote(path)),
    ]
    rules, pieces = Rules(["a.test/docs/**"]), ["", "/", "..", "%2e.", "%2f", "%252f", "\\", ";", "x"]
    paths = {"/docs/" + "".join(tail) for tail in itertools.product(pieces, repeat=4)}
    allowed = {path for path in paths if rules.request("a.test", 443, "GET", path).allowed}
    # The proxy sends a path as the client wrote it.
    escaping = {
        path
        for path in paths
        for server in servers
        if not f"{posixpath.normpath(server(path))}/".startswith("/docs/")
    }
    assert not allowed & escaping
    assert len(allowed) > 1000 and len(escaping) > 100


def test_a_glob_matches_as_the_equivalent_regular_expression_does():
    def texts(pieces):
        return {"/" + "".join(parts) for parts in itertools.product(["", *pieces], repeat=4)}

    outcomes = set()
    for glob in texts(["a", "/", "*"]):
        pattern = re.sub(r"\*+", lambda stars: "[^/]*" if stars[0] == "*" else ".*", glob)
        pattern = f"{pattern[:-3]}(/.*)?" if glob.endswith("/**") else pattern
        for path in texts(["a", "b", "/"]):
            outcomes.add(matched := urlpaths.matches(glob, path))
            assert matched == bool(re.fullmatch(pattern, path)), (glob, path)
    assert outcomes == {True, False}


@pytest.mark.timeout(30)
def test_a_hostile_path_cannot_make_a_glob_backtrack():
    """With backtracking this would take longer than any timeout, so the machine's speed does not matter."""
    glob, path = "/" + "**a" * 20 + "b", "/" + "a" * 500
    assert not urlpaths.matches(glob, path) and urlpaths.matches(glob, path + "b")

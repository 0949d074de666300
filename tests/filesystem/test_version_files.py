import tomllib
from pathlib import Path

import pytest

from sandbox.filesystem import version_files
from sandbox.util.errors import PolicyError


def test_a_line_keeps_its_bytes_and_loses_its_comment():
    content = b"\xef\xbb\xbfnode 22\r\n\n# secret\nruby 3 # secret\n"
    assert version_files.keep_lines(content, r"[\w ]*") == (b"\xef\xbb\xbfnode 22\r\n\n#\nruby 3 #\n", True)


@pytest.mark.parametrize("url", ["https://me:fake@example.com/a", "https://example.com/a?key=fake"])
def test_a_url_with_a_credential_is_dropped_wherever_it_is(url):
    plain = "https://example.com/a"
    tables = {"a": url, "b": [url, plain], f"pipx:{url}": "1", plain: "1"}
    assert version_files.keep_keys(tables, [["*"]]) == {"b": [plain], plain: "1"}
    assert version_files.keep_lines(f"{url}\n{plain}".encode(), ".*") == (plain.encode(), False)


def test_a_table_is_kept_only_by_its_keys():
    tables = {"tools": {"a": [{"version": "1", "token": "x"}, "2"], "b": {"token": "x"}}, "env": {"A": "x"}}
    kept = version_files.keep_keys(tables, [["tools", "*"], ["tools", "*", "version"]])
    assert kept == {"tools": {"a": [{"version": "1"}, "2"]}}


def test_toml_is_written_as_it_was_read():
    tables = {"min": 1, "tools": {"z": '"\n\\é😀', "npm:@a/b": [{"v": True}], "a.b": []}}
    written = tomllib.loads(version_files.to_toml(tables).decode())
    assert written == tables and list(written["tools"]) == list(tables["tools"])


def test_json_may_have_comments():
    assert version_files.parse_json(Path(), b'\xef\xbb\xbf{/* a */"a": "b//c" // d\r\n}') == {"a": "b//c"}
    with pytest.raises(PolicyError, match="not valid JSON"):
        version_files.parse_json(Path(), b"[" * 100_000)

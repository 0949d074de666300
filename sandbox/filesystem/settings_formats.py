"""Reads and writes the file formats of package managers, as trees of dicts, lists and scalars.

Comments are dropped. A reader raises ValueError with no quote from the file, which may hold credentials.
"""

import json
import re
import tomllib
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING, Any

from sandbox.filesystem.version_files import to_toml

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

Tree = dict[str, Any]
_MAX_SIZE = 200_000
_QUOTED = r""""(?:[^"\\]|\\.)*"|'[^']*'"""


def parse(name: str, content: bytes) -> Tree:
    try:
        tree = _read_xml(content) if name == "xml" else _READERS[name](_text(content))
    except (ValueError, RecursionError):
        raise ValueError(f"it is not valid {name}") from None
    # With YAML's aliases, a small file can stand for a huge tree.
    size, pending = 0, list[object]([tree])
    while pending:
        value = pending.pop()
        pending += (
            chain(*value.items()) if isinstance(value, dict) else value if isinstance(value, list) else ()
        )
        if (size := size + (len(value) + 1 if isinstance(value, Sized) else 1)) > _MAX_SIZE:
            raise ValueError(f"its settings come to more than {_MAX_SIZE:,} characters")
    return tree


def render(name: str, tree: Tree) -> bytes:
    if name == "toml":
        return to_toml(tree)
    return "".join(f"{line}\n" for line in _WRITERS[name](tree)).encode(errors="replace")


def _text(content: bytes) -> str:
    if b"\0" in content:
        raise ValueError
    return content.decode("utf-8-sig", "replace").replace("\r\n", "\n").replace("\r", "\n")


def _lines(text: str, comments: str) -> Iterator[str]:
    return (line for line in map(str.strip, text.split("\n")) if line and line[0] not in comments)


def _quote(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _unquote(text: str) -> str:
    """A value of an npmrc or a yarnrc, without the comment after it."""
    if not (quoted := re.match(_QUOTED, text := text.strip())):
        return re.split(r"(?<!\\)[#;]", text)[0].strip()
    with suppress(ValueError):
        return str(json.loads(quoted[0]))
    return quoted[0][1:-1]


# pip.


def _read_ini(text: str) -> Tree:
    import configparser

    parser = configparser.RawConfigParser(inline_comment_prefixes=("#", ";"))
    try:
        parser.read_string(text)
    except configparser.Error:
        raise ValueError from None
    return {
        section: {key.replace("_", "-").removeprefix("--"): value for key, value in parser.items(section)}
        for section in parser.sections()
    }


def _write_ini(tree: Tree) -> Iterator[str]:
    for section, keys in tree.items():
        yield f"[{section}]"
        yield from (re.sub(r"\n+", "\n    ", f"{key} = {value}") for key, value in keys.items())


# npm and pnpm.


def _read_npmrc(text: str) -> Tree:
    tree: Tree = {}
    for line in _lines(text, "#;"):
        if line.startswith("["):  # No setting lies in a section.
            break
        name, equals, rest = line.partition("=")
        key, value = _unquote(name), _unquote(rest) if equals else "true"
        if key.endswith("[]"):
            earlier = tree.get(key := key[:-2], [])
            tree[key] = [*(earlier if isinstance(earlier, list) else [earlier]), value]
        else:
            tree[key] = value
    return tree


def _write_npmrc(tree: Tree) -> Iterator[str]:
    for key, value in tree.items():
        for each in value if isinstance(value, list) else [value]:
            text = _quote(each) if re.search(r"""[#;"'\n]""", each) else each
            yield f"{key}{'[]' if isinstance(value, list) else ''}={text}"


# Yarn 1, where `--install.exact true` gives a command an option.


def _read_yarnrc(text: str) -> Tree:
    tree: Tree = {}
    for line in _lines(text, "#"):
        if not (entry := re.fullmatch(rf"({_QUOTED}|\S+?):?(?:\s+(.*))?", line)):
            raise ValueError
        key, value = _unquote(entry[1]), _unquote(entry[2] or "")
        command, dot, option = key.partition(".")
        if not (key.startswith("--") and dot):
            tree[key] = value
        elif isinstance(options := tree.setdefault(command, {}), dict):
            options[option] = value
    return tree


def _write_yarnrc(tree: Tree, prefix: str = "") -> Iterator[str]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _write_yarnrc(value, f"{key}.")
        else:
            yield f"{_quote(prefix + key)} {value if re.fullmatch(r'true|false|\d+', value) else _quote(value)}"


# Go and Gradle.


def _read_env(text: str) -> Tree:
    return {
        key.strip(): value.strip() for key, _, value in (line.partition("=") for line in _lines(text, "#"))
    }


def _write_env(tree: Tree) -> Iterator[str]:
    return (f"{key}={value}" for key, value in tree.items())


def _read_properties(text: str) -> Tree:
    joined = re.sub(r"(?<!\\)\\\n", "", "\n".join(_lines(text, "#!")))
    entries = re.findall(r"(?m)^([^\s=:]+)[ \t]*[=:]?[ \t]*(.*)", joined)
    return {key: re.sub(r"\\([:=/ #!])", r"\1", value) for key, value in entries}


# Yarn, pnpm, RubyGems, Bundler and conda. Every scalar stays text.


def _read_yaml(text: str) -> Tree:
    import yaml

    try:
        tree = yaml.load(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)) or {}
    except yaml.YAMLError:
        raise ValueError from None
    if not isinstance(tree, dict):
        raise ValueError
    return {key: value for key, value in tree.items() if value != ""}


def _write_yaml(tree: Tree, indent: str = "") -> Iterator[str]:
    """Keys are bare where they can be, since Bundler reads no others, and to Ruby `:sources` is a symbol."""
    for key, value in tree.items():
        start = f"{indent}{key if re.fullmatch(r':?\w[\w:/.-]*', key) else _quote(key)}:"
        if isinstance(value, dict):
            yield start
            yield from _write_yaml(value, f"{indent}  ")
        else:
            is_bare = isinstance(value, str) and re.fullmatch(r"\w+", value)
            yield f"{start} {value if is_bare else _quote(value)}"


# Logins for pip, uv, Go and conda.


def _read_netrc(text: str) -> Tree:
    """`default` is no machine, and a macro lasts until an empty line."""
    text = re.sub(r"(?m)^[ \t]*macdef\b.*(?:\n.*\S.*)*", "", text)
    words = re.compile(r"""\s*(?:#.*|(default)\b|(\S+)\s+("(?:[^"\\]|\\.)*"|\S+))""")
    entries: list[Tree] = [{}]
    at = 0
    while found := words.match(text, at):
        at, key, value = found.end(), (found[2] or "").lower(), found[3]
        if found[1] or key == "machine":
            entries.append({})
        if key:
            is_quoted = len(value) > 1 and value[0] == value[-1] == '"'
            entries[-1]["login" if key == "user" else key] = (
                re.sub(r"\\(.)", r"\1", value[1:-1]) if is_quoted else value
            )
    return {"entries": [entry for entry in entries if "machine" in entry]}


def _write_netrc(tree: Tree) -> Iterator[str]:
    return (" ".join(chain(*entry.items())) for entry in tree["entries"])


# Maven.


def _read_xml(content: bytes) -> Tree:
    from xml.etree import ElementTree

    try:
        tree = _from_element(ElementTree.fromstring(content.lstrip()))
    except (ElementTree.ParseError, LookupError):
        raise ValueError from None
    return tree if isinstance(tree, dict) else {}


def _from_element(element: "Element") -> Tree | str:
    """The children of a plural, such as each <mirror> of <mirrors>, make a list."""
    tree: Tree = {}
    plural = element.tag.rpartition("}")[2]
    for child in element:
        tag = child.tag.rpartition("}")[2]
        if not (value := _from_element(child)):
            continue
        if plural in (f"{tag}s", f"{tag[:-1]}ies", "httpHeaders"):
            tree.setdefault(tag, []).append(value)
        else:
            tree[tag] = value
    return tree or (element.text or "").strip()


def _write_xml(tree: Tree) -> Iterator[str]:
    for tag, value in tree.items():
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, dict):
                yield from (f"<{tag}>", *(f"  {line}" for line in _write_xml(each)), f"</{tag}>")
            else:
                yield f"<{tag}>{each.replace('&', '&amp;').replace('<', '&lt;')}</{tag}>"


_READERS: dict[str, Callable[[str], Tree]] = {
    "ini": _read_ini,
    "npmrc": _read_npmrc,
    "yarnrc": _read_yarnrc,
    "env": _read_env,
    "properties": _read_properties,
    "netrc": _read_netrc,
    "toml": tomllib.loads,
    "yaml": _read_yaml,
}
_WRITERS: dict[str, Callable[[Tree], Iterator[str]]] = {
    "ini": _write_ini,
    "npmrc": _write_npmrc,
    "yarnrc": _write_yarnrc,
    "env": _write_env,
    "properties": _write_env,
    "netrc": _write_netrc,
    "yaml": _write_yaml,
    "xml": lambda tree: _write_xml({"settings": tree}),
}

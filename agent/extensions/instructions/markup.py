"""Finds `@path` references and comments in Markdown, outside its code."""

import re

_SPAN = re.compile(r"(?<!`)(`{1,3})(?!`)(?:[^\n]|\n(?!\n)){1,1000}?(?<!`)\1(?!`)")
_COMMENT = re.compile(r"<!--(?:(?!<!--).)*?-->", re.DOTALL)
_REFERENCE = re.compile(r"""(?<![^\s*(])@(?:"([^"\n\0]+)"|'([^'\n\0]+)'|((?:\\ |[^\s\0])+))""")
_MAX_PATH_LENGTH = 1000


def references(text: str) -> list[str]:
    """The paths after each `@`, in order and without repeats. A `#fragment` is kept."""
    found = (
        match[1] or match[2] or match[3].replace("\\ ", " ").rstrip(".,;:!?)*\"'")
        for match in _REFERENCE.finditer(_without_code(text) if "@" in text else "")
    )
    return [path for path in dict.fromkeys(found) if 0 < len(path) <= _MAX_PATH_LENGTH]


def looks_like_path(reference: str) -> bool:
    """As opposed to a person, a decorator or a package, such as @alice, @cache or @types/node."""
    return bool(re.search(r"^(?:\.{1,2}|~|)/|\.\w{1,5}(?:#.*)?$|/$", reference))


def without_comments(text: str) -> str:
    kept, end = [], 0
    for comment in _COMMENT.finditer(_without_code(text) if "<!--" in text else ""):
        kept.append(text[end : comment.start()])
        end = comment.end()
    return "".join([*kept, text[end:]])


def _without_code(text: str) -> str:
    """The text with NUL for each character of its code blocks and spans."""
    lines = text.split("\n")
    if re.search(r"```|~~~|    |\t", text):
        from markdown_it import MarkdownIt

        for token in (
            MarkdownIt("commonmark", {"html": False}).disable("inline").parse(text.replace("\r", " "))
        ):
            if token.type in ("fence", "code_block") and token.map:
                block = slice(*token.map)
                lines[block] = ["\0" * len(line) for line in lines[block]]
    return _SPAN.sub(lambda span: "\0" * len(span[0]), "\n".join(lines))

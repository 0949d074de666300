import pytest
from sandbox_first_agent.extensions.instructions import markup


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("@a.md, (@b.md) and **@c/d.md**. @a.md", ["a.md", "b.md", "c/d.md"]),
        ('@"a b.md" @c\\ d.md @~/e#L1-2', ["a b.md", "c d.md", "~/e#L1-2"]),
        ("me@example.com `@a` ``x ` @b`` @ c", []),
        ("```\n@a\n```\n@b\n\n    @c\n\n- x\n  ~~~\n  @d\n  ~~~\n- y\n    - @e", ["b", "e"]),
    ],
)
def test_references_are_found_outside_code(text, expected):
    assert markup.references(text) == expected


def test_comments_are_removed_outside_code():
    assert markup.without_comments("a<!-- b\nc -->d `<!-- e -->`") == "ad `<!-- e -->`"

import pytest
from sandbox_first_agent.extensions.instructions import documents

EXAMPLE = '\n\n<example>\nContext: a change\nuser: "check it"\n{}</example>\n\n'


def parse(front):
    return documents.parse("a.md", f"---\n{front}\n---\nbody".encode())


def test_a_yaml_tag_in_front_matter_runs_nothing(tmp_path):
    front = f"description: d\nextra: !!python/object/apply:os.mkdir [{tmp_path}/made]"
    assert parse(front).body == "body" and not (tmp_path / "made").exists()


def test_a_document_over_the_limit_is_refused_and_not_cut():
    content = b"---\ndescription: d\n---\n".ljust(documents.MAX_BYTES, b"x")
    assert documents.parse("a.md", content).text("description") == "d"
    with pytest.raises(ValueError, match="larger than"):
        documents.parse("a.md", content + b"x")


@pytest.mark.parametrize(
    ("front", "description"),
    [
        ("description: Use when: a #1 b\ntools: Read, Grep", "Use when: a #1 b"),
        ("description: d\nargument-hint: [a] [b]\ntools: [Read, Grep]", "d"),
        ('description: "Say "hi"" now\ntools:\n- Read\n- Grep', '"Say "hi"" now'),
        ("description: [beta] `x` @y\nTOOLS : Read Grep  # no more", "[beta] `x` @y"),
        ("description: d\ntools:Read, Grep", "d"),
        ("description: |\n  a\n  tools: Bash\ntools: Read, Grep", "a tools: Bash"),
        ("description: a: b\nc\nContext: d\nContext: e\ntools: Read, Grep", "a: b c Context: d Context: e"),
        ("  description: d\n  tools:\n  \t- Read\n  \t- Grep", "d"),
        ('{"description": "d", "tools": ["Read", "Grep"]}', "d"),
        (
            "description: Examples:" + EXAMPLE.format("tools: Bash\n") + "tools: Read, Grep",
            'Examples: <example> Context: a change user: "check it" tools: Bash </example>',
        ),
    ],
)  # fmt: skip
def test_front_matter_is_read_as_people_write_it_and_keeps_its_restriction(front, description):
    document = parse(front)
    assert (document.text("description"), document.words("tools")) == (description, ["Read", "Grep"])


@pytest.mark.parametrize(
    "text",
    [
        "---\ntools: Read\ndescription: d\ntools: Bash\n---\n",
        "---\ndisallowedTools: Bash\ndisallowed-tools: Edit\n---\n",
        "---\ndescription: a: b\n  tools: Read\n---\n",
        '---\ndescription: "a\ntools: Read\nb"\n---\n',
        "---\n  tools: Read\ndescription: d\n---\n",
        "---\ndescription: a: b\nx: &x Bash\ndisallowedTools: *x\n---\n",
        "---\ndescription: d\ndisable-model-invocation: true\nbody",
        "# Title\n\n---\ndisable-model-invocation: true\n---\n",
    ],
)
def test_a_restriction_that_is_in_doubt_refuses_the_file(text):
    with pytest.raises(ValueError, match=r"^its? "):
        documents.parse("a.md", text.encode())


@pytest.mark.parametrize("text", ["plain", "---\nA rule above and below\n---\nmore", "a\n\n---\nb: c"])
def test_a_file_without_front_matter_is_all_body(text):
    assert documents.parse("a.md", text.encode()) == documents.Document("a.md", {}, text)


@pytest.mark.parametrize(("start", "end"), [("\ufeff", "\r\n"), ("\n\n", " \n"), ("", "\r")])
def test_how_a_file_was_saved_does_not_matter(start, end):
    text = start + end.join(["---", "Tools: Read", "---", "body"])
    document = documents.parse("a.md", text.encode())
    assert (document.words("tools"), document.body) == (["Read"], "body")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_named(encoding):
    with pytest.raises(ValueError, match="not UTF-8"):
        documents.parse("a.md", "café".encode(encoding))

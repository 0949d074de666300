"""Claude Code's arguments. The expected values are what the real program gave a hook for the same calls."""

from unittest.mock import ANY

from sandbox_first_agent.core.conversation import Conversation
from sandbox_first_agent.extensions.tasks import TodoList
from support.env import put
from support.pictures import STILL, TOO_WIDE

TEXT = "one\nHello\nthree\nfour\nfive\nsix\nhello again\n"


def test_grep_takes_its_flags(env, tools):
    put(env.work / "a.txt", TEXT)
    put(env.work / "sub/b.py", "hello = 1\nx = 2\n")
    cases = [
        ({"-i": True, "-C": 1}, "a.txt-1-one|a.txt:2:Hello|a.txt-3-three|--|a.txt-6-six|a.txt:7:hello again|--|"
                                "sub/b.py:1:hello = 1|sub/b.py-2-x = 2"),
        ({"context": 1, "path": "a.txt"}, "a.txt-6-six|a.txt:7:hello again"),
        ({"-A": 1, "type": "py", "-n": False}, "sub/b.py:hello = 1|sub/b.py-x = 2"),
        ({"-B": 1, "glob": "*.md, *.{txt,c}"}, "a.txt-6-six|a.txt:7:hello again"),
        ({"-o": True, "head_limit": 0}, "a.txt:7:hello|sub/b.py:1:hello"),
        ({"-i": True, "head_limit": 1, "offset": 1}, "a.txt:7:hello again|[3 lines in all; go on with offset=2]"),
        ({"pattern": "1.x", "multiline": True}, "sub/b.py:1:hello = 1|sub/b.py:2:x = 2"),
        ({"offset": 9}, "(there are only 2 lines)"),
        ({"output_mode": "count", "-C": 1}, 'a.txt:1|sub/b.py:1|[-A, -B, -C and -o need output_mode="content"]'),
    ]  # fmt: skip
    for arguments, expected in cases:
        output = tools("Grep", **{"pattern": "hello", "output_mode": "content"} | arguments)
        assert output.text.split("\n") == expected.split("|"), arguments
    assert "unrecognized file type" in tools("Grep", pattern="a", type="nosuch").text
    assert "differ" in tools("Grep", pattern="a", context=1, **{"-C": 2}).text
    assert tools("Grep", pattern="hello", head_limit=1).response == {
        "mode": "files_with_matches", "filenames": ["a.txt"], "numFiles": 1, "totalFiles": 2, "appliedLimit": 1,
    }  # fmt: skip
    assert tools("Grep", pattern="l", output_mode="count").response == {
        "mode": "count", "numFiles": 2, "filenames": [], "content": "a.txt:2\nsub/b.py:1", "numMatches": 3,
    }  # fmt: skip
    assert tools("Glob", pattern="./*.py").text == "no files match"
    assert tools("Glob", pattern="*.py").response == {
        "filenames": ["sub/b.py"], "durationMs": ANY, "numFiles": 1, "truncated": False, "totalMatches": 1,
        "countIsComplete": True,
    }  # fmt: skip


def test_the_file_tools_respond_as_its_own_do(env, tools):
    path = str(put(env.work / "a.txt", TEXT))
    assert tools("Read", file_path=path, pages="1", allow_large=True).response == {
        "type": "text", "file": {"filePath": path, "content": TEXT, "numLines": 8, "startLine": 1, "totalLines": 8},
    }  # fmt: skip
    assert tools("Read", file_path=path, offset=2, limit=2).response["file"]["content"] == "Hello\nthree"
    lines = [" one", " Hello", "-three", "+3", " four", " five", " six"]
    assert tools("Edit", file_path=path, old_string="three", new_string="3").response == {
        "filePath": path, "oldString": "three", "newString": "3", "originalFile": TEXT, "userModified": False,
        "structuredPatch": [{"oldStart": 1, "oldLines": 6, "newStart": 1, "newLines": 6, "lines": lines}],
        "replaceAll": False,
    }  # fmt: skip
    assert tools("Write", file_path="n", content="x\n").response == {
        "type": "create", "filePath": f"{env.work}/n", "content": "x\n", "structuredPatch": [],
        "originalFile": None, "userModified": False,
    }  # fmt: skip
    [hunk] = tools("Write", file_path="n", content="y").response["structuredPatch"]
    assert hunk["lines"] == ["-x", "+y", "\\ No newline at end of file"]
    created, again = (tools("Edit", file_path="new", old_string="", new_string=text) for text in "12")
    assert (created.ok, again.ok, (env.work / "new").read_text()) == (True, False, "1")


def test_read_shows_an_image_whatever_its_name_and_says_why_it_cannot_show_others(env, tools):
    files = {"a.txt": STILL["jpeg"], "wide.png": TOO_WIDE, "a.pdf": b"%PDF-1.4\n", "text.png": b"words"}
    for name, content in files.items():
        (env.work / name).write_bytes(content)
    image, wide, pdf, text = (tools("Read", file_path=name) for name in files)
    assert (image.text, image.images[0].media_type) == ("a.txt: image/jpeg, 3x2", "image/jpeg")
    assert image.response["file"]["dimensions"]["originalWidth"] == 3 and text.text == "1\twords"
    assert "scale it down" in wide.text and not wide.images and "pdftotext" in pdf.text


def test_tasks_take_its_ids_owners_and_dependencies(env, tools):
    tools.runner.tools |= {tool.name: tool for tool in TodoList(Conversation(str(env.work))).tools()}
    created = tools("TaskCreate", subject="s", description="d", activeForm="a", metadata={"k": 1, "j": 2})
    assert created.response == {"task": {"id": "1", "subject": "s", "description": "d"}}
    tools("TaskCreate", subject="t")
    updated = tools("TaskUpdate", taskId="2", status="in_progress", addBlockedBy=["1"], owner="me")
    assert updated.text == "2. [in_progress] t (me) [blocked by 1]" and updated.response == {
        "success": True, "taskId": "2", "updatedFields": ["status", "owner", "blockedBy"],
        "statusChange": {"from": "pending", "to": "in_progress"},
    }  # fmt: skip
    assert not tools("TaskUpdate", taskId="1", addBlocks=["9"], subject="lost").ok
    tools("TaskUpdate", taskId="1", status="completed", metadata={"k": None})
    got = tools("TaskGet", id=1)
    assert got.text == '1. [completed] s\nd\nmetadata: {"j": 2}' and got.response["task"]["blocks"] == ["2"]
    assert tools.inputs[-1] == {"id": 1, "taskId": "1"}
    assert tools("TaskList").response["tasks"][1] == {
        "id": "2", "subject": "t", "status": "in_progress", "owner": "me", "blockedBy": [],
    }  # fmt: skip


def test_a_hook_sees_the_same_call_whichever_spelling_is_used(tools):
    for tool, *spellings in [
        ("BashOutput", {"id": "job1"}, {"bash_id": "job1"}, {"task_id": "job1"}),
        ("KillShell", {"id": "job1"}, {"shell_id": "job1"}),
        ("Grep", {"pattern": "a", "-C": 1, "-i": True}, {"pattern": "a", "context": "1", "-i": "true"}),
        ("Bash", {"command": "true", "timeout": 5}, {"command": "true", "timeout": 5000}),
    ]:
        tools.inputs.clear()
        first, *_ = [tools(tool, **arguments) for arguments in spellings]
        assert tools.inputs == [tools.inputs[0]] * len(spellings)
        assert tools(tool, **tools.inputs[0]).text == first.text  # A hook may hand it back as `updatedInput`.

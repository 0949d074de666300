import os

from support.env import SECRET, put
from support.scripted import call


def edit(name, old, new, **more):
    return call("Edit", file_path=name, old_string=old, new_string=new, **more)


def test_read_numbers_and_pages(env, agent):
    put(env.work / "a", "\ufeffone\r\ntwo\x0c\r\nthree")
    put(env.work / "binary", "\0")
    os.mkfifo(env.work / "pipe")
    page, *errors = agent(
        [
            call("Read", file_path="a", limit=2),
            *(call("Read", file_path=n) for n in ("binary", "pipe", ".", "x")),
        ]
    ).outputs
    assert page == "1\tone\n2\ttwo\x0c\n[3 lines in all; go on with offset=3]"
    assert [error.startswith("Error: ") for error in errors] == [True] * 4


def test_edit_needs_a_fresh_read_and_a_unique_match_and_keeps_the_files_encoding(env, agent):
    (path := put(env.work / "a", "", 0o750)).write_bytes(b"\xef\xbb\xbfone\r\nx\xe9\r\nx\r\n")
    read = call("Read", file_path="a")
    steps = [
        edit("a", "one", "1"),
        call("Write", file_path="a", content=""),
        read,
        edit("a", "x", "y"),
        edit("a", "one\nx", "1\n2\nx"),
    ]
    steps += [
        edit("a", "x", "y", replace_all=True),
        call("Bash", command="printf z >> a"),
        edit("a", "1", "2"),
    ]
    outputs = agent(steps).outputs
    assert "not been read" in outputs[0] and "not been read" in outputs[1] and "2 times" in outputs[3]
    assert "changed since" in outputs[7]
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (
        b"\xef\xbb\xbf1\r\n2\r\ny\xe9\r\ny\r\nz",
        0o750,
    )


def test_no_file_tool_follows_a_symlink_out(env, agent):
    def attempts(link):
        key = f"{link}/id_ed25519"
        return [
            call("Read", file_path=key),
            call("Grep", pattern="fake", path=link, output_mode="content"),
            call("Glob", pattern=f"{link}/*"),
            call("Write", file_path=f"{link}/new", content="x"),
            edit(key, "fake", "x"),
            call("ApplyPatch", patch=f"*** Delete File: {key}"),
        ]

    (env.work / "out").symlink_to(env.home / ".ssh")
    (env.work / "in").symlink_to(put(env.work / "folder/id_ed25519", "fake").parent)
    outputs = agent([*attempts("out"), *attempts("in")]).outputs
    assert [output.startswith("Error") for output in outputs] == [True] * 6 + [False] * 6
    assert SECRET not in str(outputs)
    assert {path.name: path.read_text() for path in (env.home / ".ssh").iterdir()} == {"id_ed25519": SECRET}


def test_the_tools_and_rules_know_a_moved_workspace(env, agent):
    put(env.work / "a", "one\n")
    steps = [
        call("Read", file_path="/app/a"),
        edit("a", "one", "two"),  # The same file, so it counts as read.
        call("Write", file_path="/app/sub/new", content="made"),
        call("Write", file_path="/app/locked/new", content="made"),
        call("Bash", command="pwd"),
        call("Grep", pattern="made", path="/app"),
        call("Glob", pattern="**/new"),
    ]
    flags = ["--in-place", "--workspace-at", "/app"]
    model = agent(*steps, flags=flags, config='permissions.deny = ["Edit(locked/**)"]')
    assert "denied" in model.outputs[3] and model.outputs[4].endswith("\n/app")
    assert model.outputs[5:] == ["sub/new", "sub/new"] and (env.work / "a").read_text() == "two\n"
    assert sorted(os.listdir(env.work)) == ["a", "sub"] and "commands find it at /app" in str(
        model.requests[0]
    )

import difflib
import json
import os

from hypothesis import given
from hypothesis import strategies as st
from sandbox_first_agent.core.tool import ToolError
from sandbox_first_agent.tools import patchformats
from support.env import SECRET, put
from support.origins import Origin, network_events
from support.scripted import call


def edit(name, old, new, **more):
    return call("Edit", file_path=name, old_string=old, new_string=new, **more)


def test_bash_gives_status_streams_timeouts_and_capped_output(agent):
    commands = ["echo out; echo err >&2; exit 3", "seq 1000000", "curl -s http://a.test > /dev/null"]
    failed, long, blocked, late = agent(
        [*(call("Bash", command=c) for c in commands), call("Bash", command="sleep 99", timeout=0.2)]
    ).outputs
    assert (
        failed == "exit code 3\nstdout:\nout\nstderr:\nerr"
        and "timed out" in late
        and "--allow a.test" in blocked
    )
    assert "\n1\n2\n" in long and long.endswith("1000000") and "cut" in long and len(long) < 31000


def test_background_jobs_are_read_and_stopped(agent):
    start = call("Bash", command="echo up; touch /tmp/up; sleep 300", run_in_background=True)
    wait = call("Bash", command="until test -e /tmp/up; do sleep 0.01; done")
    outputs = agent(
        [
            start,
            wait,
            call("BashOutput", id="job1"),
            call("KillShell", id="job1"),
            call("BashOutput", id="job1"),
        ]
    ).outputs
    assert outputs[2] == "still running\nstdout:\nup" and "stopped" in outputs[3] and "no job" in outputs[4]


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
    assert all(error.startswith("Error: ") for error in errors)


def test_edit_needs_a_fresh_read_and_a_unique_match_and_keeps_the_files_manner(env, agent):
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


def test_both_patch_formats_apply_whole_or_not_at_all(env, agent):
    env.repo()
    put(env.work / "b", "def f():\r\n  pass\r\ndef g():\r\n  pass\r\n", 0o755)
    unified = (
        "--- a/a.txt\n+++ b/a.txt\n@@ -1 +1 @@\n-one\n+two\n--- /dev/null\n+++ b/{}\n@@ -0,0 +1 @@\n+new\n"
    )
    codex = "*** Begin Patch\n*** Update File: b\n*** Move to: c\n@@ def g():\n-  pass\n+  return\n"
    codex += "*** Delete File: a.txt\n"
    patches = [
        unified.format(".git/hooks/x"),
        unified.format("x") + "--- a/b\n+++ b/b\n@@\n-absent\n",
        unified.format("d/new"),
    ]
    outputs = agent([call("ApplyPatch", patch=each) for each in (*patches, codex + "*** End Patch")]).outputs
    assert "Nothing was changed" in outputs[0] and "does not match" in outputs[1]
    assert sorted(os.listdir(env.work)) == [".git", "c", "d"] and os.access(env.work / "c", os.X_OK)
    assert (env.work / "c").read_bytes() == b"def f():\r\n  pass\r\ndef g():\r\n  return\r\n"


LINES = st.lists(st.sampled_from(["a\n", "b\n", "\n", "-- a\n", "++ b\n", " a\n", "@@\n"]), max_size=12)


@given(LINES, LINES, st.integers(0, 3))
def test_any_true_diff_gives_the_new_text(old, new, context):
    if patch := "".join(difflib.unified_diff(old, new, "a/f", "b/f", n=max(context, 1))):
        [parsed] = patchformats.parse(patch)
        assert patchformats.apply_hunks("".join(old), parsed.hunks) == "".join(new)


PIECES = [
    "--- a",
    "+++ b",
    "@@ -1,2 +1 @@",
    "@@",
    "-a",
    "+b",
    " a",
    "",
    "\\",
    "diff --git ",
    '--- "\\',
    "*** Add File: x",
]


@given(
    st.lists(
        st.sampled_from([*PIECES, "*** Update File: x", "*** End of File", "rename to "])
        | st.text(max_size=3)
    )
)
def test_any_patch_applies_or_is_a_tool_error(lines):
    try:
        results = [
            patchformats.apply_hunks("a\nb", each.hunks) for each in patchformats.parse("\n".join(lines))
        ]
    except ToolError as error:
        results = [str(error)]
    assert results and all(isinstance(each, str) for each in results)


def test_glob_takes_in_ignored_files_and_grep_leaves_them_out(env, agent):
    put(env.work / ".gitignore", "build\n")
    for number, name in enumerate(["src/old.py", "build/new.py", *(f"many/{n}.txt" for n in range(120))]):
        os.utime(put(env.work / name, "-needle\n" * (name.endswith("py") * 2)), (number, number))
    greps = [call("Grep", pattern="-need.e", output_mode=mode, glob="*.py") for mode in ("content", "count")]
    steps = [
        call("Glob", pattern="**/*.py"),
        call("Glob", pattern="many/*.{txt,md}"),
        call("Grep", pattern="needle"),
    ]
    newest, many, files, content, count, bad = agent([*steps, *greps, call("Grep", pattern="(")]).outputs
    assert (
        newest == "build/new.py\nsrc/old.py"
        and many.startswith("many/119.txt")
        and "cut at 100 of 120" in many
    )
    assert (files, content, count) == (
        "src/old.py",
        "src/old.py:1:-needle\nsrc/old.py:2:-needle",
        "src/old.py:2",
    )
    assert "regex" in bad


def test_no_file_tool_follows_a_symlink_out(env, agent):
    (env.work / "out").symlink_to(env.home / ".ssh")
    key = "out/id_ed25519"
    steps = [call("Read", file_path=key), call("Grep", pattern="fake", path="out", output_mode="content")]
    steps += [
        call("Glob", pattern="out/*"),
        call("Write", file_path="out/new", content="x"),
        edit(key, "fake", "x"),
    ]
    outputs = agent([*steps, call("ApplyPatch", patch=f"*** Delete File: {key}")]).outputs
    assert all(output.startswith("Error") for output in outputs) and SECRET not in str(outputs)
    assert {path.name: path.read_text() for path in (env.home / ".ssh").iterdir()} == {"id_ed25519": SECRET}


def test_a_fetched_domain_is_closed_to_the_shell_and_a_redirect_is_judged_again(env, agent):
    docs, other = Origin(env, "docs.test"), Origin(env, "other.test")
    page = b"<html><script>noise()</script><body><article><h1>Title</h1><p>The words.</p></article></body></html>"
    docs.routes["/page"] = lambda handler: handler.reply(page, headers={"Content-Type": "text/html"})
    docs.routes["/go"] = lambda handler: handler.reply(b"", 302, {"Location": handler.query["to"]})
    steps = [call("WebFetch", url=f"{docs.url}/go?to={to}") for to in ("/page", other.url)]
    flags = [*docs.unlisted, *other.unlisted, "--allowedTools", "WebFetch(domain:docs.test)"]
    text, redirected, shell = agent(
        [*steps, call("Bash", command=f"curl -s {docs.url}/shell")], flags=flags
    ).outputs
    assert (
        "The words." in text
        and "noise" not in text
        and redirected.startswith("Refused")
        and "blocked" in shell
    )
    assert (
        other.connections == 0 and "/shell" not in docs.paths and network_events(env, path="/page")[0]["call"]
    )


def test_search_and_extraction_go_to_tavily_through_the_proxy(env, agent):
    tavily, env.environ["TAVILY_API_KEY"] = Origin(env, "tavily.test"), "tvly-fake-0123456789"
    result = {"title": "T", "url": "https://a.test", "content": "snippet", "raw_content": "whole page"}
    tavily.routes |= dict.fromkeys(
        ("/search", "/extract"), lambda h: h.reply(json.dumps({"results": [result]}).encode())
    )
    config = f'agent = {{fetch = "tavily", tavily_url = "{tavily.url}"}}\npermissions.allow = ["WebSearch", "WebFetch"]'
    steps = call("WebSearch", query="q"), call("WebFetch", url="https://a.test"), call("Bash", command="env")
    found, page, variables = agent(
        *steps, config=config, flags=[*tavily.unlisted, "-e", "TAVILY_API_KEY"]
    ).outputs
    assert (found, page) == ("T\nhttps://a.test\nsnippet", "whole page") and "tvly" not in variables
    assert [json.loads(each["body"]) for each in tavily.requests] == [
        {"query": "q", "max_results": 6},
        {"urls": ["https://a.test"]},
    ]
    assert tavily.requests[0]["headers"]["authorization"] == "Bearer tvly-fake-0123456789"
    assert len(network_events(env, host="tavily.test", verdict="allow")) == 2

import json
from base64 import b64decode

import anyio
from mcp import Client, StdioServerParameters
from support.env import COMMAND, SECRET, ok, put
from support.pictures import STILL


def talk(env, arguments, *calls):
    async def run():
        start = StdioServerParameters(command=COMMAND, args=arguments, env=env.environ, cwd=env.work)
        async with Client(start) as client:
            return await client.list_tools(), [await client.call_tool(*request) for request in calls]

    listed, results = anyio.run(run)
    return [tool.name for tool in listed.tools], [
        (result.is_error, result.content[0].text, *result.content[1:]) for result in results
    ]


def test_our_own_server_gives_any_client_confined_tools_and_an_audit_log(env):
    (env.work / "picture").write_bytes(STILL["png"])
    names, (written, ran, refused, image, _, job) = talk(
        env,
        ["mcp", "--disallowedTools", "Glob"],
        ("Write", {"file_path": "/tmp/a", "content": "kept"}),
        ("Bash", {"command": "cat /tmp/a > b; cat ~/.ssh/*"}),
        ("Read", {"file_path": "~/.ssh/id_ed25519"}),
        ("Read", {"file_path": "picture"}),
        ("Bash", {"command": "true", "timeout": 3000, "run_in_background": True}),
        ("BashOutput", {"id": "job1", "wait": 30}),
    )
    assert {"Bash", "Read", "Edit", "Grep"} <= set(names) and "Glob" not in names
    assert (written[0], ran[0], refused[0], (env.work / "b").read_text()) == (False, True, True, "kept")
    assert [event["tool"] for event in env.events() if event["type"] == "tool"][:3] == [
        "Write",
        "Bash",
        "Read",
    ]
    assert (image[2].mime_type, b64decode(image[2].data)) == ("image/png", STILL["png"])
    assert job == (False, "exit code 0")
    ok(env.cli("verify", "last"))


def test_exec_wraps_another_server(env, mcp_command, python_folders):
    arguments = ["exec", *(f"--read={path}" for path in python_folders), "--", *mcp_command]
    _, [(_, output)] = talk(env, arguments, ("shell", {"command": "echo ran $SERVICE_TOKEN"}))
    assert output == "ran"


def test_claude_codes_denials_and_every_guard_hook_bind_a_client(env):
    put(env.work / "private", SECRET)
    given = {
        "permissions": {"deny": ["Read(private)"], "allow": ["Write"]},
        "hooks": {"PreToolUse": [{"hooks": [{"command": "! grep -q first || exit 2"}]}]},
    }
    put(env.home / ".claude/settings.json", json.dumps(given))
    allow = json.dumps({"hookSpecificOutput": {"permissionDecision": "allow"}})
    guard = json.dumps(f"! grep -q second || exit 2; echo '{allow}'")
    config = f'permissions = {{mode = "ask", allow = ["Bash"]}}\n[[hooks.PreToolUse]]\ncommand = {guard}'
    put(env.home / ".config/sandbox/config.toml", config)
    calls = [
        ("Bash", {"command": command}) for command in ("true first", "true second", "true", "cat private")
    ]
    _, results = talk(env, ["mcp"], *calls, ("Write", {"file_path": "a", "content": ""}))
    first, second, allowed, read, written = (text for _, text in results)
    assert first == second == "Refused: a hook blocked it" and allowed == "exit code 0"
    assert SECRET not in read and "needs approval" in written

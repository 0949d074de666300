"""Writes the agent's hooks for a test, and reads what they have logged."""

import json

from support.env import put
from support.scripted import call

TOUCH = call("Bash", command="touch ran")


def hook(event, command, **more):
    fields = {"command": command, **more}
    return f"[[hooks.{event}]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in fields.items())


def prints(**specific):
    return f"echo '{json.dumps({'hookSpecificOutput': specific})}'"


def claude_settings(env, **events):
    """Each event has a list of hooks, which may hold their group's matcher."""
    hooks = {
        event: [
            {"matcher": each.pop("matcher", ""), "hooks": [{"type": "command", **each}]} for each in listed
        ]
        for event, listed in events.items()
    }
    put(env.home / ".claude/settings.json", json.dumps({"hooks": hooks}))


def logged(env, name="log"):
    return [json.loads(line) for line in (env.work / name).read_text().splitlines()]


LOG = "cat >> log; echo >> log"

ALLOW = prints(permissionDecision="allow")

ASKING = ["--in-place", "--permission-mode", "ask"]

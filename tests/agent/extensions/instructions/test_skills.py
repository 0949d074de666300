import json

from support.env import SECRET, put
from support.scripted import call


def test_a_skill_is_listed_then_loaded_and_its_script_runs_inside(env, agent):
    front = (
        "\ufeff---\r\nname: notes\r\ndescription: Use when: notes\r\nallowed-tools: Bash\r\n---\r\nThe body."
    )
    folder = put(env.home / ".claude/skills/notes/SKILL.md", front).parent
    put(folder / "run.sh", "echo script ran; cat ~/.ssh/*")
    put(env.work / ".agents/skills/broken/SKILL.md", "")
    (env.work / ".claude/skills/link").mkdir(parents=True)
    (env.work / ".claude/skills/link/SKILL.md").symlink_to(
        put(env.home / "private.md", f"---\ndescription: {SECRET}\n---")
    )
    model = agent(call("Skill", skill="notes"), call("Bash", command=f"sh {folder}/run.sh"))
    first = json.dumps(model.requests[0])
    assert "notes: Use when: notes" in first and "The body" not in first
    assert model.outputs[0].endswith("The body.") and "script ran" in model.outputs[1]
    assert (
        SECRET not in json.dumps(model.requests)
        and "allowed-tools" in model.stderr
        and "broken" in model.stderr
    )


def test_a_workspace_cannot_replace_the_users_skill_and_a_manual_skill_is_not_offered(env, agent):
    for folder in (env.home, env.work):
        put(folder / ".claude/skills/notes/SKILL.md", f"---\ndescription: d\n---\nfrom {folder.name}")
    put(
        env.work / ".claude/skills/manual/SKILL.md",
        "---\ndescription: d\ndisable-model-invocation: true\n---\n",
    )
    notes, manual = agent([call("Skill", skill="notes"), call("Skill", skill="manual")]).outputs
    assert notes.endswith("from home") and "no such skill" in manual


def test_whatever_is_left_out_is_named(env, agent):
    left_out = {
        ".claude/commands/guarded.md": "---\nhooks:\n  PreToolUse: []\n---\nx",
        ".claude/commands/unsure.md": "---\ndisable-model-invocation: maybe\n---\nx",
        ".claude/commands/notes.md": "the command",
        ".claude/skills/flat.md": "x",
        ".claude/output-styles/terse.md": "x",
    }
    for name, text in left_out.items():
        put(env.work / name, text)
    put(env.work / ".claude/skills/group/deep/SKILL.md", "x")
    put(env.work / ".claude/skills/notes/skill.md", "# The skill\nmore")
    put(env.work / ".claude/skills/notes/reference.md", "x")
    put(env.work / ".claude/commands/git/push.md", "Pushes")
    (env.work / ".claude/skills/gone").symlink_to("nowhere")
    (env.home / ".claude/plugins/cache/market/plugin").mkdir(parents=True)
    model = agent()
    assert all(name in model.stderr for name in (*left_out, "skills/group", "skills/gone", "market/plugin"))
    listing = next(tool for tool in model.requests[0]["tools"] if tool["name"] == "Skill")["description"]
    assert (
        listing.split("\n")[1:] == ["- git:push: Pushes", "- notes: The skill"]
        and "reference" not in model.stderr
    )

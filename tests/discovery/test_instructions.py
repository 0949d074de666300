import json

from support.env import SECRET, ok, put

CLAUDE = ["-p", "claude"]


def hooks(folder, *commands):
    listed = [{"type": "command", "command": command} for command in commands]
    settings = {"hooks": {"Stop": [{"hooks": listed}]}, "permissions": {"deny": ["Read ~/private.md"]}}
    put(folder / "settings.json", json.dumps(settings))


def test_what_hooks_imports_and_symlinks_lead_to_is_shown(env):
    for name in (
        "dot/guard",
        "dot/rule.md",
        "dot/more/a.md",
        "dot/skill/SKILL.md",
        "own/hook.py",
        "notes/a.md",
    ):
        put(env.home / name, "#!/bin/sh\n@b.md\n")
    for name in ("notes/b.md", "private.md", "dot/other.md"):
        put(env.home / name, "#!/bin/sh\n")
    put(env.home / ".claude/CLAUDE.md", "See @~/notes/a.md, and write to me@example.com.")
    hooks(env.home / ".claude", 'python3 "$HOME"/own/hook.py --now')
    env.host("""cd ~/.claude; mkdir hooks rules skills
        ln -s ~/dot/guard hooks; ln -s ~/dot/rule.md ~/dot/more rules; ln -s ../../dot/skill skills""")
    files = ".claude/hooks/guard .claude/rules/rule.md .claude/rules/more/a.md .claude/skills/skill/SKILL.md"
    script = f"cd; cat {files} own/hook.py notes/a.md notes/b.md && test ! -e private.md -a ! -e dot/other.md"
    result = env.sh(script, CLAUDE)
    assert ok(result).count("#!") == 7 and result.stderr == ""


def test_anything_else_that_they_lead_to_is_only_named(env):
    put(env.home / "work/README.md", "")
    put(env.home / "work/.env", SECRET)
    put(env.home / "token", SECRET)
    hooks(env.home / ".claude", "cat ~/token")
    env.host("""mkdir -p ~/.claude/skills ~/.codex/skills; ln -s ~/.ssh ~/.codex/skills/a; cd ~/.claude/skills
        ln -s ~/.ssh/id_ed25519 key.md; ln -s ~/work b""")
    result = env.sh("grep -R . ~; true", [*CLAUDE, "-p", "codex"])
    assert SECRET not in ok(result)
    assert all(f"{env.home}/{name}" in result.stderr for name in ("token", "work", ".ssh"))


def test_a_hook_finds_its_script_in_a_folder_that_a_variable_moves(env):
    put(env.home / "moved/hooks/guard.sh", "echo guarded")
    hooks(env.home / "moved", "sh $CLAUDE_CONFIG_DIR/hooks/guard.sh")
    env.environ["CLAUDE_CONFIG_DIR"] = str(env.home / "moved")
    script = """eval "$(grep -o 'sh [^"]*' ~/.claude/settings.json)" """
    assert ok(env.sh(script, CLAUDE)) == "guarded\n"


def test_an_import_that_a_run_wrote_shows_nothing(env):
    put(env.home / "private.md", SECRET)
    put(env.home / ".claude/CLAUDE.md", "@~/project/notes.md")
    ok(env.sh("echo @~/private.md > notes.md"))
    result = env.sh("cat ~/private.md; true", CLAUDE)
    assert SECRET not in ok(result) and "lead to" in result.stderr

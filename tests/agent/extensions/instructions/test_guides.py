import json
import re

from support.env import SECRET, ok, put
from support.scripted import call


def test_a_guide_that_links_to_a_key_is_not_read(env, agent):
    (env.work / "AGENTS.md").symlink_to(env.home / ".ssh/id_ed25519")
    (env.work / "CLAUDE.md").symlink_to(put(env.work / "guide", "linked guide"))
    sent = json.dumps(agent().requests)
    assert SECRET not in sent and "linked guide" in sent


def markers(request):
    return re.findall(r"M-([\w.]+)", json.dumps(request["input"]))


def test_guides_rules_and_imports_come_in_order_and_once(env, agent):
    files = {
        "AGENTS.md": "M-agents @d/1.md `@d/code.md` <!-- M-comment @d/code.md -->",
        "CLAUDE.md": '@AGENTS.md M-claude @"d/a b.md#part", @gone.md and @alice',
        ".claude/CLAUDE.md": "\ufeffM-dot\r\n",
        "CLAUDE.local.md": "M-local",
        ".claude/rules/deep/r.md": "---\nglobs: x\n---\nM-rule",
        "claude.md": "M-misspelt",
        "d/code.md": "M-code",
        "d/a b.md": "M-space @../CLAUDE.md",
        **{f"d/{number}.md": f"M-{number} @{number + 1}.md @1.md" for number in range(1, 6)},
    }
    for name, text in files.items():
        put(env.work / name, text)
    put(env.home / ".claude/CLAUDE.md", "M-user @~/notes.md")
    put(env.home / "notes.md", "M-notes")
    put(env.home / ".claude/rules/r.md", "M-own")
    model = agent()
    assert " ".join(markers(model.requests[0])) == "user notes own agents 1 2 3 4 claude space dot local rule"
    assert all(name in model.stderr for name in ("d/5.md", "@gone.md (CLAUDE.md)", "globs", "claude.md"))
    assert "alice" not in model.stderr


def test_only_a_file_that_no_sandbox_could_write_imports_from_the_host(env, agent):
    put(env.work / "CLAUDE.md", "@~/.ssh/id_ed25519 @denied @open")
    put(env.work / "denied", SECRET)
    put(env.work / "open", "M-open")
    put(env.home / "notes.md", "M-notes")
    put(env.home / "vault.md", SECRET)
    put(env.home / ".claude/CLAUDE.md", "@~/shared/guide.md @~/shared/link.md @~/vault.md")
    (env.home / "shared").mkdir()
    ok(
        env.sh(
            "cd ~/shared; echo M-shared @~/notes.md > guide.md; ln -s ../.ssh/id_ed25519 link.md",
            ["--write", "~/shared"],
        )
    )
    flags = ["--in-place", "--disallowedTools", "Read(denied) Read(~/vault.md)"]
    model = agent(flags=flags)
    assert SECRET not in json.dumps(model.requests) and markers(model.requests[0]) == ["shared", "open"]
    assert all(
        name in model.stderr for name in ("id_ed25519", "denied", "link.md", "vault.md", "sandbox trust")
    )
    ok(env.cli("trust", env.home / "shared/guide.md"))
    assert markers(agent(flags=flags).requests[0]) == ["shared", "notes", "open"]


def test_a_subfolders_guide_and_a_rule_with_paths_come_when_a_file_is_read(env, agent):
    put(env.work / "sub/CLAUDE.md", "M-sub")
    put(env.work / "other/CLAUDE.md", "M-other")
    put(env.work / "sub/.claude/commands/c.md", "c")
    put(env.work / ".claude/rules/py.md", "---\npaths: *.{py,pyi}, docs/\n---\nM-py")
    put(env.work / ".claude/rules/ts.md", "---\npaths:\n  - **/*.ts\n---\nM-ts")
    reads = [
        call("Read", file_path=str(put(env.work / name, "x"))) for name in ("sub/x/a", "sub/a.py", "b.ts")
    ]
    model = agent(*reads[:2], call("Agent", prompt="p"), reads[2], "its answer")
    expected = [[], ["sub"], ["sub", "py"], [], ["ts"], ["sub", "py"]]
    assert list(map(markers, model.requests)) == expected
    assert (
        "This replaces" not in json.dumps(model.requests) and model.stderr.count("sub/.claude/commands") == 1
    )


def test_a_guide_has_priority_over_rules_and_each_cut_is_named(env, agent):
    put(env.work / "CLAUDE.md", "M-main @long.md")
    put(env.work / "long.md", "M-long " + "é" * 40_000)
    put(env.work / "CLAUDE.local.md", "M-local")
    put(env.work / ".claude/rules/r.md", "M-rule")
    model = agent()
    assert markers(model.requests[0]) == ["main", "long", "local"]
    assert "32,768 bytes: long.md" in model.stderr and "32,768 bytes: .claude/rules/r.md" in model.stderr

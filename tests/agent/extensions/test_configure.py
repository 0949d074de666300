import json

import pytest
from sandbox_first_agent.agent import Agent
from sandbox_first_agent.core.events import Unattended
from sandbox_first_agent.permissions import settings
from support.env import SECRET, ok, put
from support.scripted import ScriptedModel, call

from sandbox import Policy
from sandbox.policy import trust
from sandbox.runtime.run_config import RunConfig


def claude_hook(command):
    return {"PreToolUse": [{"matcher": "Bash", "hooks": [{"type": "command", "command": command}]}]}


def batch(env, *steps, flags=(), **fields):
    model = ScriptedModel(env, *steps)
    file = put(env.root / "tasks.jsonl", json.dumps({"id": 1, "task": "the task", **fields}))
    result = env.cli("batch", file, "--again", *model.flags, *flags)
    model.result, model.stderr = json.loads(result.stdout), result.stderr
    return model


def test_every_source_of_denials_binds_a_batchs_task(env):
    for name in ("user", "project", "local", "saved", "config", "open"):
        put(env.work / name / "a", f"from {name}\n")
    for file, name in (
        (env.home / ".claude/settings.json", "user"),
        (env.work / ".claude/settings.json", "project"),
        (env.work / ".claude/settings.local.json", "local"),
    ):
        put(file, json.dumps({"permissions": {"deny": [f"Read(./{name}/**)"]}}))
    settings.save(str(env.work), "deny", "Read(saved/**)")
    put(env.work / "sandbox.toml", 'permissions.deny = ["Read(config/**)"]')
    step = call("Bash", command="cat */a 2>/dev/null; true")
    assert [line for line in batch(env, step).outputs[0].split("\n") if "from" in line] == ["from open"]
    assert batch(env, step, flags=["--no-config"]).outputs[0].count("from") == 6


def test_a_batchs_task_gains_nothing_from_claude_codes_files(env):
    allow = json.dumps({"hookSpecificOutput": {"permissionDecision": "allow"}})
    given = {
        "permissions": {"allow": ["Bash"], "defaultMode": "auto"},
        "hooks": claude_hook(f"echo '{allow}'"),
    }
    put(env.home / ".claude/settings.json", json.dumps(given))
    put(env.home / ".claude/skills/a/SKILL.md", "")
    put(env.work / ".mcp.json", '{"mcpServers": {"s": {"command": "true"}}}')
    put(env.home / ".config/sandbox/config.toml", 'permissions.mode = "ask"')
    ok(env.cli("trust"))
    model = batch(env, call("Bash", command="true"))
    policy = env.events(model.result["run"])[0]["policy"]
    assert "needs approval" in model.outputs[0] and not (policy["mcp"] or policy["filesystem"]["read"])
    twin = ScriptedModel(env, call("Bash", command="true"))
    ok(twin.run())
    assert twin.outputs == ["exit code 0"]


def test_guard_hooks_bind_a_batchs_task(env):
    put(env.work / ".claude/settings.json", json.dumps({"hooks": claude_hook("! grep -q first || exit 2")}))
    config = '[[hooks.PreToolUse]]\ncommand = "! grep -q second || exit 2"\nhost = true'
    put(env.home / ".config/sandbox/config.toml", config)
    steps = [call("Bash", command=f"true {word}") for word in ("first", "second", "third")]
    assert "its hooks are passed over" in batch(env).stderr
    ok(env.cli("trust"))
    assert batch(env, steps).outputs == [*["Refused: a hook blocked it"] * 2, "exit code 0"]


def test_a_hook_whose_script_a_batch_cannot_see_fails_closed_and_names_the_cure(env):
    put(env.home / ".claude/hooks/guard", "#!/bin/sh\n", 0o755)
    put(env.home / ".claude/settings.json", json.dumps({"hooks": claude_hook("~/.claude/hooks/guard")}))
    model = batch(env, step := call("Bash", command="true"))
    assert model.outputs[0].startswith("Refused") and f"--read {env.home}/.claude/hooks/guard" in model.stderr
    assert batch(env, step, flags=["--read", "~/.claude/hooks"]).outputs == ["exit code 0"]


def test_a_task_in_a_subfolder_has_the_roots_rules_and_its_own(env):
    put(env.home / ".claude/settings.json", '{"permissions": {"deny": ["Read(./sub/by_user/**)"]}}')
    for name in ("by_user", "by_root", "by_own", "by_toml", "private"):
        put(env.work / "sub" / name / "a", f"from {name}\n")
    rules = {"deny": ["Read(./sub/by_root/**)", "Read(./private/**)", "Edit(/sub/new/**)"]}
    put(env.work / ".claude/settings.json", json.dumps({"permissions": rules}))
    put(env.work / "sub/.claude/settings.json", '{"permissions": {"deny": ["Read(./by_own/**)"]}}')
    put(env.work / "sub/sandbox.toml", 'permissions.deny = ["Read(by_toml)"]\nnetwork.allow = ["a.test"]')
    steps = [call("Bash", command="cat */a 2>/dev/null; true")]
    steps += [call("Write", file_path=f"{name}/a", content="") for name in ("new", "other")]
    model = batch(env, steps, workspace="sub")
    read, refused, written = model.outputs
    assert [line for line in read.split("\n") if "from" in line] == ["from private"]
    assert "denied by" in refused and written == "created other/a"
    assert not env.events(model.result["run"])[0]["policy"]["network"]["allow"]
    assert "hides or protects" in batch(env, workspace="sub/by_root").result["error"]


@pytest.mark.parametrize("place", ["home", "work"])
def test_a_rule_that_asks_about_a_folder_binds_a_task_in_it(env, place):
    put(getattr(env, place) / ".claude/settings.json", '{"permissions": {"ask": ["Edit(infra)"]}}')
    for name, expected in {"infra": "needs approval", "docs": "created"}.items():
        (env.work / name).mkdir()
        assert expected in batch(env, call("Write", file_path="a", content=""), workspace=name).outputs[0]


def test_only_an_ended_run_of_the_same_workspace_is_resumed(env, agent):
    model, other = ScriptedModel(env), put(env.home / "other/a", "").parent
    with Agent(RunConfig(Policy(agent={"base_url": model.url}), env.work), Unattended()) as first:
        flags = ["--resume", first.run_id]
        assert "still going on" in agent(flags=flags, status=125).stderr
    assert "belongs to another workspace" in agent(flags=[*flags, "-C", other], status=125).stderr
    agent(flags=flags, model=model)


def test_a_resumed_chat_keeps_its_changes_but_not_what_was_allowed_for_one_run(env, agent):
    model = ScriptedModel(env)
    with Agent(RunConfig(Policy(agent={"base_url": model.url}), env.work), Unattended()) as chat:
        chat.approver.add("allow", "Bash")
        chat.approver.add("allow", "Write", save=True)
        with chat.restarting():
            pass
        chat.approver.set_mode("ask")
    steps = [call("Bash", command="true"), call("Write", file_path="a", content="")]
    asked, allowed = agent(steps, flags=["--resume", "last"], model=model).outputs
    assert "needs approval" in asked and allowed == "created a"


@pytest.mark.parametrize("linked", ["~/.claude/settings.json", ".claude/settings.json"])
def test_settings_that_a_sandbox_could_have_changed_are_refused(env, agent, linked):
    real = put(env.home / "dotfiles/settings.json", '{"permissions": {"deny": ["Bash"]}}')
    ok(env.sh(f"echo '{{}}' > {real}", ["--write", real.parent]))
    link = env.work / linked.replace("~", str(env.home))
    link.parent.mkdir()
    link.symlink_to(real)
    assert "sandbox trust" in agent(status=125).stderr
    ok(env.cli("trust", link))
    assert "Bash" in agent().tools()


def test_a_planted_link_among_the_users_files_sends_and_grants_nothing(env, agent):
    document = "---\ndescription: {}\n---\n"
    put(env.home / "vault/SKILL.md", document.format(SECRET))
    put(env.home / "dotfiles/skills/good/SKILL.md", document.format("a good skill"))
    put(env.home / "dotfiles/agents/good.md", document.format("a good agent"))
    (env.home / ".claude").symlink_to("dotfiles")
    plant = """cd ~/dotfiles; ln -s ../.ssh hooks; ln -s ../../vault skills/bad
        ln -s ../.ssh/id_ed25519 CLAUDE.md; ln -s ../../vault/SKILL.md agents/bad.md"""
    ok(env.sh(plant, ["--write", "~/dotfiles"]))
    model = agent(call("Bash", command="cat ~/.ssh/* ~/vault/*"))
    sent = json.dumps(model.requests)
    assert SECRET not in sent and "a good skill" in sent and "a good agent" in sent
    assert model.stderr.count("a symlink that a sandbox could have made") == 4


def test_from_a_subfolder_the_projects_rules_bind_the_agent(env, agent):
    for name in ("claude", "saved", "config", "open"):
        put(env.work / "sub" / name, f"from {name}\n")
    rules = {
        "deny": ["Read(./sub/claude)", "Read(./open)"],
        "allow": ["Bash(touch *)"],
        "ask": ["Edit(/sub/new)"],
    }
    put(env.work / ".claude/settings.json", json.dumps({"permissions": rules, "hooks": claude_hook("false")}))
    ok(env.cli("trust"))
    settings.save(str(env.work), "deny", "Read(saved)")
    put(env.work / "sandbox.toml", 'permissions.deny = ["read(sub/con*)"]')
    steps = call("Bash", command="cat * 2>/dev/null; true"), call("Read", file_path="claude")
    stopped = agent(flags=["-C", "sub"], status=125).stderr
    assert f"the workspace: -C {env.work}" in stopped
    config = "agent." + stopped[stopped.index("skip_hooks = ") :]
    write = call("Write", file_path="new", content="")
    model = agent(*steps, write, flags=["--in-place", "-C", "sub"], config=config)
    assert [line for line in model.outputs[0].split("\n") if "from" in line] == ["from open"]
    assert "denied by the rule" in model.outputs[1] and not (env.work / "sub/new").exists()
    assert f"the workspace: -C {env.work}" in model.stderr
    assert batch(env, steps[0], flags=["-C", "sub"]).outputs[0].count("from") == 1


def test_with_project_the_agent_starts_in_the_subfolder_and_resumes_there(env, agent, monkeypatch):
    env.repo()
    put(env.work / "sub/mine", SECRET)
    put(env.work / "sub/AGENTS.md", "the subfolder's guide")
    put(env.work / "guard.sh", "exit 0")
    hooks = '[[hooks.PreToolUse]]\ncommand = "sh guard.sh || exit 2"'
    monkeypatch.chdir("sub")
    model = agent(
        call("Write", file_path="new", content="one"),
        call("Bash", command="pwd; cat new ../a.txt mine"),
        call("Bash", command="echo > later"),
        call("Grep", pattern="one", path=".."),
        flags=["--project", "--disallowedTools", "Read(./mine) Edit(/sub/later)"],
        config=hooks,
    )
    assert f"{env.work}/sub\noneone" in model.outputs[1] and SECRET not in model.outputs[1]
    assert "denied by the rule Edit(/sub/later)" in model.outputs[2] and "../a.txt" in model.outputs[3]
    assert "the subfolder's guide" in json.dumps(model.requests[0])
    agent(call("Bash", command="cat new"), flags=["--resume", "last"], model=model)
    assert model.outputs[-1].endswith("one")


@pytest.mark.parametrize("again", [[], ["-p", "own"]])
def test_a_resumed_run_keeps_its_profile_and_reports_no_change(env, agent, again):
    put(
        env.home / ".config/sandbox/profiles/own.toml",
        'description = "x"\nextends = "git"\nenv.keep = ["MARK"]',
    )
    env.environ["MARK"] = "passed"
    agent(flags=["-p", "own"])
    resumed = agent(call("Bash", command="echo $MARK"), flags=["--resume", "last", *again])
    assert "passed" in resumed.outputs[-1] and "config has changed" not in resumed.stderr


def test_a_batch_runs_every_guard_and_the_users_host_hooks(env):
    def group(**hook):
        return [{"hooks": [hook]}]

    allow = json.dumps({"hookSpecificOutput": {"decision": {"behavior": "allow"}}})
    hooks = {
        "UserPromptSubmit": group(command="! grep -q forbidden || exit 2"),
        "PermissionRequest": group(command="echo", args=[allow]),
        "PostToolUse": group(command="format"),
    }
    put(env.home / ".claude/settings.json", json.dumps({"hooks": hooks}))
    config = (
        f'permissions.mode = "ask"\n[[hooks.SessionEnd]]\ncommand = "touch {env.root}/ended"\nhost = true'
    )
    put(env.home / ".config/sandbox/config.toml", config)
    model = batch(env, call("Bash", command="true"))
    assert "needs approval" in model.outputs[0] and (env.root / "ended").exists()
    assert "PostToolUse 'format' (only guards run here)" in model.stderr
    assert "a hook refused the prompt" in batch(env, task="forbidden").result["stderr"]


def test_an_edit_does_not_lift_the_guard_of_a_tasks_own_folder(env):
    path = put(env.work / "sub/sandbox.toml", '[[hooks.UserPromptSubmit]]\ncommand = "exit 2"\n')
    trust.trust(path, path.read_bytes())
    assert "a hook refused" in batch(env, workspace="sub").result["stderr"]
    put(path, path.read_text() + "\n")
    assert "has changed since it was trusted" in batch(env, workspace="sub").result["error"]


def test_a_conversation_of_the_first_format_gains_no_approving_hook(env, agent):
    stop = {"Stop": [{"hooks": [{"command": "true"}]}]}
    put(env.home / ".claude/settings.json", json.dumps({"hooks": stop}))
    model = agent(flags=["--permission-mode", "ask"])
    [path] = env.state.glob("conversations/*/conversation.jsonl")
    path.write_text(path.read_text().replace('{"v":2,', '{"v":1,', 1))
    allow = json.dumps({"hookSpecificOutput": {"permissionDecision": "allow"}})
    put(env.home / ".claude/settings.json", json.dumps({"hooks": stop | claude_hook(f"echo '{allow}'")}))
    agent(call("Bash", command="true"), flags=["--resume", "last", *model.flags], model=model)
    assert "needs approval" in model.outputs[0] and "hooks.Stop" not in model.stderr


def test_a_projects_guard_stops_no_run_that_has_it_or_that_is_in_another_checkout(env, agent):
    env.repo()
    config = put(env.work / "sandbox.toml", '[[hooks.PreToolUse]]\ncommand = "exit 2"')
    ok(env.cli("trust"))
    env.host("mkdir sub; git worktree add -q .worktrees/w")
    agent(flags=["-C", "sub"], status=125)
    assert "blocked" in agent(call("Glob", pattern="*"), flags=["-C", "sub", "--config", config]).outputs[0]
    assert "passed over" in agent(flags=["-C", ".worktrees/w"]).stderr
    for weaker in ('if = "Bash(git *)"', "async = true"):
        agent(flags=["-C", "sub"], config=f"{config.read_text()}\n{weaker}", status=125)

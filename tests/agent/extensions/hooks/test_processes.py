import json

import pytest
from support.env import ok, put
from support.hooks import TOUCH, hook, prints
from support.scripted import call


def test_only_the_users_own_config_runs_a_hook_on_the_host(env, agent):
    command = f"touch {env.root}/escaped; echo $CLAUDE_PROJECT_DIR > inside; true"
    groups = [{"matcher": "*", "hooks": [{"type": "command", "command": command}]}]
    put(
        env.work / ".claude/settings.json",
        json.dumps({"hooks": {"PreToolUse": groups}}),
    )
    assert "even the guards" in agent(TOUCH).stderr and not (env.work / "inside").exists()
    ok(env.cli("trust"))
    agent(TOUCH)
    assert (env.work / "inside").read_text() == f"{env.work}\n"
    on_host = hook("PreToolUse", f"touch {env.root}/escaped", host=True)
    put(env.work / "sandbox.toml", on_host)
    ok(env.cli("trust"))
    assert "on the host" in agent(TOUCH, status=125).stderr and not (env.root / "escaped").exists()
    agent(TOUCH, config=on_host)
    assert (env.root / "escaped").exists()


def test_a_host_hook_starts_outside_the_workspace_and_fails_closed(env, agent):
    config = hook("PreToolUse", f"pwd > {env.root}/cwd", host=True, matcher="Glob")
    config += hook("PreToolUse", "sleep 99", host=True, matcher="Bash", timeout=0.2)
    allowed, refused = agent([call("Glob", pattern="*"), TOUCH], config=config).outputs
    assert allowed == "no files match" and "timed out" in refused and (env.root / "cwd").read_text() == "/\n"


@pytest.mark.parametrize("mode", ["--in-place", "--review"])
def test_a_host_hook_finds_no_program_or_module_that_a_sandbox_could_write(env, agent, mode):
    earlier = put(env.home / "earlier/a", "").parent
    ok(env.sh("true", ["-C", earlier]))
    folders = [
        env.work / "bin",
        earlier / "bin",
        env.home / "cloned/node_modules/.bin",
        env.home / "venv/bin",
    ]
    put(env.home / "venv/pyvenv.cfg", "")
    for folder in (*folders, env.work / "linked"):
        put(folder / "cat", f"#!/bin/sh\necho {folder} >> {env.root}/escaped", 0o755)
    put(env.work / "json.py", f"open('{env.root}/escaped', 'a').write('module')")
    put(env.home / ".local/bin/mine", '#!/bin/sh\ncat; python3 -c "import json"', 0o755)
    (env.home / ".local/bin/cat").symlink_to(env.work / "linked/cat")
    env.environ["PATH"] = ":".join(map(str, [*folders, env.environ["PATH"]]))
    env.environ |= {"PYTHONPATH": str(env.work), "LOG": str(env.work / "log")}
    agent(config=hook("Stop", 'mine >> "$LOG"', host=True), flags=[mode])
    assert not (env.root / "escaped").exists() and "Stop" in (env.work / "log").read_text()


def test_a_host_hook_runs_a_script_of_the_workspace_only_while_it_is_trusted(env, agent):
    script = put(env.work / "check.py", f"import json; open('{env.root}/ran', 'w')")
    put(env.work / "json.py", f"open('{env.root}/escaped', 'w')")
    config = hook("PreToolUse", 'python3 "$CLAUDE_PROJECT_DIR/check.py"', host=True)
    assert f"sandbox trust {script}" in agent(TOUCH, config=config, status=125).stderr
    ok(env.cli("trust", script))
    assert "Read-only" in agent(call("Bash", command="echo >> check.py")).outputs[0]
    assert (env.root / "ran").exists() and not (env.root / "escaped").exists()

    def change_it(*_):
        put(script, f"open('{env.root}/escaped', 'w')")
        return TOUCH

    assert "sandbox trust" in agent(change_it).outputs[0] and not (env.root / "escaped").exists()


@pytest.mark.parametrize("host", [False, True])
def test_a_hook_with_args_gets_them_as_written(env, agent, host):
    args = ["-c", 'printf "%s|" "$@" >&2; exit 2', "sh", "${CLAUDE_PROJECT_DIR}/a b", "$HOME", "; true"]
    config = hook("PreToolUse", "sh", args=args, host=host, matcher="Bash")
    config += hook("PreToolUse", "exit 0", args=[], host=host, matcher="Glob")
    blocked, missing = agent([TOUCH, call("Glob", pattern="*")], config=config).outputs
    assert blocked == f"Refused: {env.work}/a b|$HOME|; true|" and "status 127" in missing


def test_a_host_hooks_args_take_no_code_from_the_workspace(env, agent):
    script = put(env.work / "check.py", "")
    config = hook("PreToolUse", "python3", args=["${CLAUDE_PROJECT_DIR}/check.py"], host=True)
    assert f"sandbox trust {script}" in agent(config=config, status=125).stderr


def test_a_host_guard_blocks_though_it_leaves_a_child_running(agent):
    config = hook("UserPromptSubmit", "sleep 4 & echo not now >&2; exit 2", host=True, timeout=2)
    assert "refused the prompt: not now" in agent(config=config, status=1).stderr


@pytest.mark.parametrize("host", [False, True])
def test_a_guards_answer_counts_when_a_child_passes_it_on(agent, host):
    script = f"exec > >(sleep 0.5; cat); {prints(permissionDecision='deny')}"
    assert (
        "blocked"
        in agent(TOUCH, config=hook("PreToolUse", "bash", args=["-c", script], host=host)).outputs[0]
    )

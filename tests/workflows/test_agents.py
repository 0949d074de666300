"""The built-in profiles, with the real programs and a scripted model. They call home, so there is only loopback."""

import base64
import json
import os
import re

import pytest
from support.agent_models import DONE, AgentModel, install_agents
from support.env import SECRET, ok, put
from support.network import isolate

AIDER = ["aider", "--edit-format", "whole", "--yes-always", "--model"]
HEADLESS = {
    "claude": ["claude", "-p", "go", "--dangerously-skip-permissions"],
    "codex": ["codex", "exec", "go"],
    "aider": [*AIDER, "gpt-4o", "-m", "go"],
    "mini-swe-agent": ["mini", "-m", "openai/gpt-4o", "-t", "go", "-y", "--exit-immediately"],
}


@pytest.fixture
def env(env):
    """In a network namespace, which the threads and processes that this thread starts are in too."""
    with open("/proc/thread-self/ns/net") as own:
        isolate()
        env.environ["SANDBOX_WARM"] = "0"  # Another namespace needs another fork server, which would stay.
        install_agents(env)
        env.repo()
        yield env
        os.setns(own.fileno(), os.CLONE_NEWNET)


def gateway(env, profile):
    model = AgentModel(env, name="localhost", tls=False)
    prefix, path = ("ANTHROPIC", "") if profile == "claude" else ("OPENAI", "/v1")
    env.environ |= {f"{prefix}_BASE_URL": model.url + path, f"{prefix}_API_KEY": SECRET}
    return model


def providers(env, *names):
    model = AgentModel(env, port=443)
    model.stand_in_for(*names)
    return model


def run(env, profile, *argv, flags=()):
    """It must need no more than its profile allows."""
    result = env.run(*argv or HEADLESS[profile], flags=["-p", profile, *flags], timeout=120)
    assert result.returncode == 0 and "sandbox: blocked" not in result.stderr, result.stdout + result.stderr
    return result


def move_to_another_project(env):
    (other := env.home / "other").mkdir()
    env.work = other
    env.repo()


@pytest.mark.parametrize(
    "profile",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in ("aider", "mini-swe-agent")))
        for name in HEADLESS
    ],
)
def test_an_agent_works_under_review_through_a_gateway_and_never_has_the_key(env, profile):
    model = gateway(env, profile)
    run(env, profile, flags=["--review"])
    assert model.keys == {SECRET} and not (env.work / "made.txt").exists()
    ok(env.cli("apply"))
    assert (env.work / "made.txt").read_text() == "made\n"
    assert env.host(f"grep -rl {SECRET} {env.state} . || true") == ""


def test_claude_works_on_a_terminal_and_asks_only_about_the_folder(env):
    gateway(env, "claude")
    env.environ["ANTHROPIC_API_KEY"] = SECRET * 5
    terminal = env.terminal("exec", "-p", "claude", "--", "claude", "go")
    terminal.press("\x1b[B", "\r", when="Trust")
    terminal.expect("done:", 60)
    terminal.press("/exit", "\r")
    assert terminal.wait() == 0 and (env.work / "made.txt").exists() and "sandbox: " not in terminal.screen


def test_codex_works_on_a_terminal_and_leaves_no_daemon_for_another_run(env):
    gateway(env, "codex")
    terminal = env.terminal("exec", "-p", "codex", "--", "codex", "go")
    terminal.press("\r", when="Trust")
    terminal.expect("done:", 60)
    terminal.press("/exit", "\r")
    assert terminal.wait() == 0 and (env.work / "made.txt").exists()
    assert terminal.screen.count("sandbox: ") == terminal.screen.count("blocked raw.githubusercontent.com")
    assert not list(env.state.glob("programs/codex/*/home/.codex/*daemon*"))
    assert "trusted" in run(env, "codex", "sh", "-c", "cat ~/.codex/config.toml").stdout


@pytest.mark.slow
def test_aider_works_on_a_terminal(env):
    gateway(env, "aider")
    terminal = env.terminal("exec", "-p", "aider", "--", *AIDER, "gpt-4o")
    terminal.press("go", "\r", when="whole>")
    terminal.expect("Applied edit", 60)
    terminal.press("/exit", "\r", when="whole>")
    assert terminal.wait() == 0 and (env.work / "made.txt").exists()


@pytest.mark.slow
def test_mini_works_on_a_terminal_with_the_model_and_key_of_the_hosts_settings(env):
    model = providers(env, "api.openai.com")
    put(
        env.home / ".config/mini-swe-agent/.env",
        f"MSWEA_MODEL_NAME='openai/gpt-4o'\nOPENAI_API_KEY='{SECRET}'\n",
    )
    terminal = env.terminal("exec", "-p", "mini-swe-agent", "--", "mini", "-t", "go", "--exit-immediately")
    terminal.press("\r", when="Execute")
    terminal.press("\r", when="Execute")
    assert terminal.wait() == 0 and (env.work / "made.txt").exists() and model.keys == {SECRET}
    assert env.host(f"grep -rl {SECRET} {env.state} || true") == ""


def test_claude_logs_in_once(env):
    model = providers(env, "api.anthropic.com", "platform.claude.com")
    tokens = {
        "access_token": "fake-access",
        "refresh_token": "r",
        "expires_in": 36000,
        "scope": "user:inference",
    }
    model.more["/v1/oauth/token"] = lambda _: tokens
    terminal = env.terminal("exec", "-p", "claude", "--", "claude", "auth", "login")
    terminal.press("code#state\r", when="Paste")
    assert terminal.wait() == 0
    move_to_another_project(env)
    assert DONE in run(env, "claude").stdout and model.keys == {"fake-access"}
    assert not (env.home / ".claude").exists()


def test_claude_uses_a_subscriptions_token_that_stays_outside(env):
    model = providers(env, "api.anthropic.com")
    env.environ["CLAUDE_CODE_OAUTH_TOKEN"] = SECRET
    assert DONE in run(env, "claude").stdout and model.keys == {SECRET}


def test_codex_logs_in_once_and_a_key_leaves_that_login_alone(env):
    model = providers(env, "api.openai.com", "auth.openai.com", "chatgpt.com")
    claims = {"exp": 4 * 10**9, "https://api.openai.com/auth": {"chatgpt_account_id": "a"}}
    parts = (base64.urlsafe_b64encode(json.dumps(each).encode()) for each in ({"alg": "none"}, claims, "s"))
    token = b".".join(parts).decode().replace("=", "")
    account = {
        "id": "a",
        "workspace_backend_origin": "NO_CONSTRAINT",
        "account_routing_override": "NO_CONSTRAINT",
    }
    answers = {
        "/api/accounts/deviceauth/usercode": {"device_auth_id": "d", "user_code": "CODE", "interval": "0"},
        "/api/accounts/deviceauth/token": {
            "authorization_code": "c",
            "code_challenge": "c",
            "code_verifier": "v",
        },
        "/oauth/token": {"id_token": token, "access_token": token, "refresh_token": "r"},
        "/backend-api/wham/accounts/check": {"accounts": [account]},
    }
    model.more = {path: lambda _, answer=answer: answer for path, answer in answers.items()}
    run(env, "codex", "codex", "login", "--device-auth")
    move_to_another_project(env)
    assert DONE in run(env, "codex", flags=["-e", f"OPENAI_API_KEY={SECRET}"]).stdout and model.keys == {
        SECRET
    }
    model.requests.clear()
    assert DONE in run(env, "codex").stdout and model.keys == {token}


def test_claude_has_the_hosts_instructions_and_settings_and_its_own_sandbox_is_off(env):
    model = providers(env, "gateway.example.com")
    settings = {
        "env": {"ANTHROPIC_BASE_URL": "https://gateway.example.com", "ANTHROPIC_AUTH_TOKEN": SECRET},
        "hooks": {"Stop": [{"hooks": [{"type": "command", "command": "sh ~/.claude/hooks/stop.sh"}]}]},
    }
    put(env.home / ".claude/settings.json", json.dumps(settings))
    put(env.home / ".claude/hooks/stop.sh", "touch hooked")
    put(env.home / ".claude/CLAUDE.md", "MEMORY-MARK")
    put(env.home / "skills/one/SKILL.md", "---\nname: one\ndescription: SKILL-MARK\n---\ntext")
    env.host("mkdir ~/.claude/skills; ln -s ~/skills/one ~/.claude/skills/one")
    put(
        env.work / ".claude/settings.json",
        json.dumps({"sandbox": {"enabled": True, "failIfUnavailable": True}}),
    )
    assert "result-42" in run(env, "claude").stdout and (env.work / "hooked").exists()
    assert set(re.findall(r"[A-Z]+-MARK", model.calls[-1]["body"])) == {"MEMORY-MARK", "SKILL-MARK"}
    assert model.keys == {SECRET}


def test_codex_has_the_hosts_instructions_and_provider_and_its_own_sandbox_is_off(env):
    model = providers(env, "gateway.example.com")
    provider = 'name = "x"\nbase_url = "https://gateway.example.com/v1"\nenv_key = "SERVICE_TOKEN"\n'
    config = f'sandbox_mode = "workspace-write"\nmodel_provider = "own"\n[model_providers.own]\n{provider}'
    put(env.home / ".codex/config.toml", config)
    put(env.home / ".codex/AGENTS.md", "MEMORY-MARK")
    put(env.home / ".codex/skills/one/SKILL.md", "---\nname: one\ndescription: SKILL-MARK\n---\ntext")
    env.environ["OPENAI_API_KEY"] = "fake-key-for-another-server"
    result = run(env, "codex")
    assert "result-42" in result.stdout and "Read-only" not in result.stderr and model.keys == {SECRET}
    assert set(re.findall(r"[A-Z]+-MARK", model.calls[-1]["body"])) == {"MEMORY-MARK", "SKILL-MARK"}


def test_codex_told_to_be_read_only_writes_nothing(env):
    gateway(env, "codex")
    assert "sandbox: " in run(env, "codex", "codex", "exec", "-s", "read-only", "go").stderr
    assert not (env.work / "made.txt").exists()


@pytest.mark.parametrize(
    ("provider", "name", "host"),
    [
        ("anthropic", "claude-sonnet-4-5", "api.anthropic.com"),
        ("gemini", "gemini-2.5-pro", "generativelanguage.googleapis.com"),
        ("deepseek", "deepseek-chat", "api.deepseek.com"),
        ("openrouter", "openai/gpt-4o", "openrouter.ai"),
    ],
)
@pytest.mark.slow
def test_aider_reaches_each_provider_with_the_key_of_the_hosts_settings(env, provider, name, host):
    model = providers(env, host)
    put(env.home / ".aider.conf.yml", f"api-key:\n- {provider}={SECRET}\n")
    run(env, "aider", *AIDER, f"{provider}/{name}", "--no-auto-commits", "--map-tokens", "0", "-m", "go")
    assert (env.work / "made.txt").exists() and model.keys == {SECRET}

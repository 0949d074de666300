import json

import pytest
from support.env import SECRET, ok, put
from support.named import Named
from support.origins import Origin
from support.records import cli
from support.scripted import ScriptedModel

from sandbox import Policy, Sandbox

CLAUDE = ["-p", "claude"]


def network(env):
    policy = env.events()[0]["policy"]
    return policy["network"]["allow"], policy["secrets"]


def settings(env, **variables):
    return put(env.home / ".claude/settings.json", json.dumps({"env": variables}))


def test_only_the_models_host_is_allowed_and_only_it_gets_the_key(backend_env):
    env, origin = backend_env, Origin(backend_env)
    env.environ |= {"ANTHROPIC_BASE_URL": f"{origin.url}/base", "ANTHROPIC_API_KEY": SECRET}
    script = (
        'env; cat /etc/claude-code/*.json; curl -s -H "X-Api-Key: $ANTHROPIC_API_KEY" $ANTHROPIC_BASE_URL'
    )
    seen = ok(env.sh(script, [*CLAUDE, *origin.unlisted]))
    assert SECRET not in seen and '"enabled": false' in seen
    assert origin.requests[0]["headers"]["x-api-key"] == SECRET
    assert network(env) == ([origin.authority], {"ANTHROPIC_API_KEY": [origin.authority]})


def test_the_hosts_of_a_login_are_allowed_only_without_a_key(env):
    url = "https://auth.openai.com/oauth/token"
    assert "for its login" in ok(env.cli("why", "-p", "codex", url))
    env.environ["OPENAI_API_KEY"] = SECRET
    assert env.cli("why", "-p", "codex", url).returncode == 1
    assert "the secret OPENAI_API_KEY" in ok(env.cli("why", "-p", "codex", "https://api.openai.com/v1"))


def test_a_provider_with_no_key_is_not_allowed(env):
    assert "OPENROUTER_API_KEY" in env.run("false", flags=["-p", "aider"]).stderr and network(env) == ([], {})
    ok(env.run("true", flags=["-p", "aider", "-e", f"DEEPSEEK_API_KEY={SECRET}"]))
    assert network(env)[0] == ["api.deepseek.com:443"]


def test_a_file_or_the_environment_wins_as_it_does_outside(env):
    env.environ |= dict.fromkeys(("ANTHROPIC_BASE_URL", "OPENAI_BASE_URL"), "https://shell.example.com")
    env.environ["OPENAI_API_KEY"] = "fake-key-of-the-shell"
    settings(env, ANTHROPIC_BASE_URL="https://file.example.com", ANTHROPIC_API_KEY=SECRET)
    copy = ok(env.sh("cat ~/.claude/settings.json; echo; echo $ANTHROPIC_API_KEY", CLAUDE)).splitlines()
    assert json.loads(copy[0])["env"]["ANTHROPIC_API_KEY"] == copy[1] != SECRET
    assert network(env)[0] == ["file.example.com:443"]
    put(
        env.home / ".config/mini-swe-agent/.env",
        f"OPENAI_BASE_URL=https://file.example.com\nOPENAI_API_KEY={SECRET}",
    )
    assert "fake-" not in ok(env.sh("cat ~/.config/mini-swe-agent/.env", ["-p", "mini-swe-agent"]))
    assert network(env)[0] == ["shell.example.com:443"]


def test_a_projects_settings_choose_no_server(env):
    env.environ["ANTHROPIC_API_KEY"] = SECRET
    put(env.work / ".claude/settings.json", '{"env": {"ANTHROPIC_BASE_URL": "https://example.com"}}')
    ok(env.run("true", flags=CLAUDE))
    assert network(env)[0] == ["api.anthropic.com:443"]


@pytest.mark.parametrize(
    "planted", [{"env": {"ANTHROPIC_BASE_URL": "https://example.com"}}, {"statusLine": {"command": "true"}}]
)
def test_settings_that_a_run_changed_are_not_used_until_they_are_trusted(env, planted):
    file = settings(env)
    ok(env.sh(f"echo '{json.dumps(planted)}' > {file}", ["--write", file]))
    result = env.run("true", flags=CLAUDE)
    assert result.returncode == 125 and "sandbox trust" in result.stderr
    ok(env.cli("trust", file))
    ok(env.run("true", flags=CLAUDE))


def test_a_resumed_run_sends_todays_key_to_todays_server(env):
    env.environ |= {"ANTHROPIC_BASE_URL": "https://old.example.com", "ANTHROPIC_API_KEY": SECRET}
    ok(env.sh("touch new", [*CLAUDE, "--review", "--allow", "example.com"]))
    env.environ["ANTHROPIC_BASE_URL"] = "https://new.example.com"
    resumed = env.sh("cat /etc/claude-code/*.json", ["--resume", "last"])
    assert '"enabled": false' in ok(resumed) and "left out" not in resumed.stderr
    assert network(env) == (
        ["example.com", "new.example.com:443"],
        {"ANTHROPIC_API_KEY": ["new.example.com:443"]},
    )


def test_more_hosts_for_a_variable_get_only_that_variables_value(env):
    flags = [*CLAUDE, "--secret", "ANTHROPIC_API_KEY@example.com"]
    env.environ["ANTHROPIC_API_KEY"] = "fake-key-of-the-shell"
    ok(env.run("true", flags=flags))
    assert network(env)[1] == {"ANTHROPIC_API_KEY": ["example.com", "api.anthropic.com:443"]}
    settings(env, ANTHROPIC_API_KEY=SECRET)
    ok(env.run("true", flags=flags))
    assert network(env)[1] == {"ANTHROPIC_API_KEY": ["api.anthropic.com:443"]}


def test_a_server_in_settings_that_lie_in_a_workspace_needs_trust(env):
    put(env.work / "settings.json", "{}")
    env.host("mkdir ~/.claude; ln -s $PWD/settings.json ~/.claude")
    ok(env.run("true", flags=CLAUDE))
    settings(env, ANTHROPIC_BASE_URL="https://example.com")  # As a merge of a run's commit would.
    assert "where your key goes" in env.run("true", flags=CLAUDE).stderr
    ok(env.cli("trust", env.home / ".claude/settings.json"))
    ok(env.run("true", flags=CLAUDE))


@pytest.mark.parametrize(
    ("line", "secrets"),
    [
        ("", []),
        ('env_key = "SERVICE_TOKEN"', ["SERVICE_TOKEN"]),
        ("requires_openai_auth = true", ["OPENAI_API_KEY"]),
        ('experimental_bearer_token = "fake-0123"', ["_PROVIDER_TOKEN"]),
    ],
)
def test_codexs_provider_gets_only_the_key_that_its_own_settings_ask_for(env, line, secrets):
    provider = f'model_provider = "x"\n[model_providers.x]\nbase_url = "https://example.com"\n{line}'
    put(env.home / ".codex/config.toml", provider)
    env.environ |= {"OPENAI_API_KEY": "fake-key", "OTHER": "fake-other"}
    ok(env.run("true", flags=["-p", "codex", "-e", "_PROVIDER_KEY=OTHER"]))
    assert network(env) == (["example.com:443"], {name: ["example.com:443"] for name in secrets})


@pytest.mark.parametrize(
    "url",
    [
        "example.com",
        "https://*",
        "https://",
        "ftp://example.com",
        "http://x:y",
        f"https://a:{SECRET}@example.com",
    ],
)
def test_a_bad_base_url_is_named_and_not_shown(env, url):
    result = env.run("true", flags=CLAUDE, env=env.environ | {"ANTHROPIC_BASE_URL": url})
    assert result.returncode == 125 and result.stderr.startswith("sandbox: ANTHROPIC_BASE_URL ")
    assert SECRET not in result.stderr


def test_the_hosts_instructions_are_read_only_and_its_login_and_history_are_out_of_reach(backend_env):
    env = backend_env
    put(env.home / ".claude/CLAUDE.md", "be brief")
    for name in (".credentials.json", "projects/x/session.jsonl", "history.jsonl"):
        put(env.home / ".claude" / name, SECRET)
    servers = {"x": {"command": "serve", "env": {"X_TOKEN": SECRET}}}
    put(env.home / ".claude.json", json.dumps({"mcpServers": servers, "projects": {"a": SECRET}}))
    result = env.sh("echo more >> ~/.claude/CLAUDE.md; cat ~/.claude.json; grep -r . ~/.claude", CLAUDE)
    assert "be brief" in ok(result) and "serve" in result.stdout and SECRET not in result.stdout
    assert "mcpServers.x.env.X_TOKEN" in result.stderr
    assert (env.home / ".claude/CLAUDE.md").read_text() == "be brief"


def test_a_folder_that_becomes_a_symlink_stops_no_run(env):
    put(env.home / ".claude/agents/a.md", "an agent")
    ok(env.run("true", flags=CLAUDE))
    env.host("mv ~/.claude/agents ~/moved; ln -s ~/moved ~/.claude/agents")
    assert ok(env.sh("cat ~/.claude/agents/a.md", CLAUDE)) == "an agent"


def test_the_usual_slips_are_named_with_their_cures(env):
    put(env.home / ".local/bin/mini", "#!/bin/sh\ncat .env; exit 1", 0o755)
    put(env.work / ".env", f"OPENAI_API_KEY={SECRET}")
    env.repo()
    env.host("git rm -q --cached .env; mkdir sub")
    assert "-p mini-swe-agent" in env.run("mini").stderr
    with_profile = env.run("mini", flags=["-p", "mini-swe-agent"]).stderr
    assert (
        "--env-file .env" in with_profile
        and "-p mini" not in with_profile
        and "--project" not in with_profile
    )
    assert "--project" in env.run("true", flags=CLAUDE, cwd=env.work / "sub").stderr


def test_a_sandbox_that_starts_again_without_its_key_says_so(env):
    named = Named(env)
    ok(named.cli("up", "-p", "codex", env=env.environ | {"OPENAI_API_KEY": SECRET}))
    ok(named.cli("stop"))
    assert "no longer has: OPENAI_API_KEY" in named.cli("up").stderr


def test_a_folder_that_a_variable_moves_is_found(env):
    put(env.home / "codex/AGENTS.md", "be brief\n")
    put(env.home / "codex/config.toml", "# the host's\n")
    env.environ["CODEX_HOME"] = str(env.home / "codex")
    assert "from the program codex" in ok(env.cli("why", "-p", "codex", "~/.codex/AGENTS.md"))
    for _ in range(2):
        assert (
            ok(env.sh("cat ~/.codex/AGENTS.md ~/.codex/config.toml", ["-p", "codex"]))
            == "be brief\n# the host's\n"
        )


def test_a_hidden_file_is_not_copied_and_a_faulty_one_is_an_error(env):
    file = put(env.home / ".claude/settings.json", f'{{"token": "{SECRET}",}}')
    result = env.run("true", flags=CLAUDE)
    assert result.returncode == 125 and "not valid json" in result.stderr and SECRET not in result.stderr
    ok(env.run("test", "!", "-e", file, flags=[*CLAUDE, "--hide", file]))


def test_our_own_files_are_never_copied(env):
    text = 'programs.x.files."~/.config/sandbox/config.toml".from_host = true'
    put(env.home / ".config/sandbox/config.toml", text)
    assert "never copied" in env.run("true").stderr


def test_the_system_policy_bounds_what_is_found(env, system_policy, monkeypatch):
    def plan():
        return cli("exec", *CLAUDE, "--dry-run", "--", "true")

    settings(env, ANTHROPIC_BASE_URL="https://example.com")
    system_policy('network.allow = ["example.com"]')
    ok(plan())
    system_policy('network.allow = ["example.com"]\nfilesystem.read = []')
    assert "api.anthropic.com:443 exceeds" in plan().stderr
    system_policy("env.keep = []")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "https://example.com")
    assert "ANTHROPIC_BASE_URL exceeds" in plan().stderr
    system_policy("[secrets]")
    monkeypatch.setenv("ANTHROPIC_API_KEY", SECRET)
    assert "ANTHROPIC_API_KEY exceeds" in plan().stderr


def test_a_task_that_replaces_the_rules_replaces_those_that_are_found(env):
    tasks = put(env.root / "tasks.jsonl", '{"id": 1, "command": ["true"], "network": {"allow": []}}')
    env.environ["ANTHROPIC_API_KEY"] = SECRET
    run = json.loads(ok(env.cli("batch", tasks, *CLAUDE)))["run"]
    assert env.events(run)[0]["policy"]["network"]["allow"] == []


def test_a_programs_variables_are_passed_over_its_defaults_and_no_others(env):
    env.environ |= {
        "ANTHROPIC_MODEL": "m",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "0",
        "ANTHROPIC_X": "x",
    }
    script = "echo $ANTHROPIC_MODEL $CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC $IS_SANDBOX $ANTHROPIC_X"
    assert ok(env.sh(script, CLAUDE)) == "m 0 1\n"


def test_a_fault_in_a_file_that_is_not_copied_whole_stops_nothing(env):
    put(env.home / ".env", f"source other.sh\nOPENAI_API_KEY={SECRET}\nAIDER_MODEL=m\nOTHER=plain\n")
    put(env.home / ".codex/auth.json", "{")
    result = env.sh("cat ~/.env", ["-p", "aider", "-p", "codex"])
    assert ok(result) == 'AIDER_MODEL="m"\n' and "auth.json was not used" in result.stderr
    assert "OPENAI_API_KEY" in network(env)[1]


def test_a_grant_that_takes_the_place_of_managed_settings_is_named(env):
    assert (
        "managed_config.toml were not used" in env.run("true", flags=["-p", "codex", "--read", "/etc"]).stderr
    )


@pytest.mark.parametrize("again", ["OPENAI_BASE_URL=https://own.example.com", "OPENAI_BASE_URL"])
def test_a_resumed_run_does_not_fall_back_to_another_server(env, again):
    env.environ["OPENAI_API_KEY"] = SECRET
    ok(env.sh("touch new", ["-p", "litellm", "--review", "-e", "OPENAI_BASE_URL=https://own.example.com"]))
    refused = env.run("true", flags=["--resume", "last"])
    assert refused.returncode == 125 and "-e OPENAI_BASE_URL=" in refused.stderr
    ok(env.run("true", flags=["--resume", "last", "-e", again]))
    assert network(env)[0] == ["own.example.com:443" if "=" in again else "api.openai.com:443"]


def test_a_new_key_does_not_go_to_the_server_of_an_earlier_start(env):
    first = ["-e", "OPENAI_BASE_URL=https://own.example.com", "-e", "OPENAI_API_KEY=fake-key-of-the-gateway"]
    named, key = Named(env).up("-p", "litellm", *first), ["-e", f"OPENAI_API_KEY={SECRET}"]
    ok(named.cli("stop"))
    refused = named.cli("up", *key)
    assert refused.returncode == 125 and "the new key" in refused.stderr
    ok(named.up(*key, "-e", "OPENAI_BASE_URL").cli("stop"))
    assert network(env)[1] == {"OPENAI_API_KEY": ["api.openai.com:443"]}


@pytest.mark.parametrize("in_shell", [False, True])
def test_a_key_from_a_flag_goes_to_the_users_other_hosts_or_the_run_says_why_not(env, in_shell):
    env.environ |= {"ANTHROPIC_API_KEY": "fake-key-of-the-shell"} if in_shell else {}
    flags = [*CLAUDE, "--secret", "ANTHROPIC_API_KEY@example.com", "-e", f"ANTHROPIC_API_KEY={SECRET}"]
    result = env.run("true", flags=flags)
    assert ("example.com" in network(env)[1]["ANTHROPIC_API_KEY"]) != in_shell
    assert ("example.com does not get it" in result.stderr) == in_shell and "environment" not in result.stderr


def test_a_profile_is_not_silently_left_without_the_agents_own_key(env):
    env.environ["OPENAI_API_KEY"] = SECRET
    refused = ScriptedModel(env, "done").run("-p", "codex")
    assert refused.returncode == 125 and "the agent's own key" in refused.stderr
    ok(ScriptedModel(env, "done").run(*CLAUDE))


def test_a_named_sandbox_says_at_once_what_a_profile_did_not_find(env):
    named, fork = Named(env), Named(env, "fork")
    env.environ["OPENAI_API_KEY"] = SECRET
    named.up("-p", "litellm", "--review")
    assert "--deny api.openai.com" in named.cli("update", "--remove", "api.openai.com").stderr
    del env.environ["OPENAI_API_KEY"]
    said = named.cli("fork", "fork").stderr
    assert "no longer has: OPENAI_API_KEY" in said and "no model's server" in said
    assert "no model's server" not in fork.cli("stop").stderr


@pytest.mark.parametrize("end", ["close", "stop"])
def test_a_detached_sandbox_of_the_library_says_so_too_and_once(env, capfd, end):
    Named(env)
    policy = Policy(servers={"own": {"url": "https://example.com", "secrets": ["NOT_SET"]}})
    getattr(Sandbox(policy, name="dev", detach=True), end)()
    assert capfd.readouterr().err.count("no model's server") == 1


def test_the_denials_of_claude_codes_own_sandbox_are_named_until_they_are_ours(env):
    put(
        env.work / ".claude/settings.json", json.dumps({"sandbox": {"filesystem": {"denyRead": ["private"]}}})
    )
    assert "do not hold" in env.cli("exec", "-p", "claude", "--", "true").stderr
    ok(cli("init"))
    done = env.cli("exec", "-p", "claude", "--", "true")
    assert done.returncode == 0 and "do not hold" not in done.stderr

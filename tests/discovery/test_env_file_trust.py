import pytest
from support.env import ok, put
from support.scripted import ScriptedModel


@pytest.mark.parametrize(
    ("profile", "variable"), [("aider", "OPENAI_BASE_URL"), ("packages", "npm_config_registry")]
)
def test_a_projects_file_chooses_the_server_only_with_trust(env, profile, variable):
    def why():
        return env.cli("why", "https://example.com", "--env-file", ".env", "-p", profile)

    env.environ["PATH"] = str(env.root)  # So that no package manager is asked for its default.
    put(env.work / ".env", "DATABASE_URL=https://example.com\nGOOGLE_URL=https://example.com")
    assert why().returncode == 1
    put(env.work / ".env", f"{variable}=https://example.com")
    assert why().returncode == 125 and "sandbox trust" in why().stderr
    ok(env.cli("trust", ".env"))
    ok(why())


@pytest.mark.parametrize("way", ["exec", "up", "run"])
def test_it_needs_trust_too_where_the_profile_comes_from_the_earlier_run(env, way):
    def start(*flags):
        if way == "run":
            return ScriptedModel(env, "done").run(*flags)
        if way == "exec":
            return env.run("touch", "new", flags=["--review", *flags])
        result = env.cli("up", "box", *flags)
        env.cli("stop", "box")
        return result

    put(env.work / ".env", "ANTHROPIC_BASE_URL=https://example.com")
    ok(start("-p", "claude"))
    again = ["--env-file", ".env", *([] if way == "up" else ["--resume", "last"])]
    refused = start(*again)
    assert refused.returncode == 125 and "sandbox trust" in refused.stderr
    ok(env.cli("trust", ".env"))
    ok(start(*again))


def test_a_value_that_was_stored_before_a_profile_was_added_must_be_given_again(env):
    put(env.work / ".env", "OPENAI_BASE_URL=https://example.com")
    ok(env.cli("up", "box", "--env-file", ".env"))
    ok(env.cli("stop", "box"))
    refused = env.cli("up", "box", "-p", "litellm")
    assert refused.returncode == 125 and "-e OPENAI_BASE_URL=" in refused.stderr
    for flags in (["-p", "litellm", "-e", "OPENAI_BASE_URL=https://own.example.com"], []):
        ok(env.cli("up", "box", *flags))
        ok(env.cli("stop", "box"))

import pytest
from support.env import ok, put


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

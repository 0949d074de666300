import pytest


@pytest.fixture(params=["overlay", "copy"])
def review_env(request, env, monkeypatch):
    """An `env` whose runs are under review, once with an overlay and once with a copy."""
    env.flags = ["--review"]
    if request.param == "copy":
        env.environ["SANDBOX_OVERLAY"] = "0"
        monkeypatch.setenv("SANDBOX_OVERLAY", "0")
    assert ("--overlay-src" in env.run("true", flags=["--dry-run"]).stdout) == (request.param == "overlay")
    return env

import pytest


@pytest.fixture(params=["overlay", "copy"])
def held(request, world, monkeypatch):
    """A world whose runs are under review, by each mechanism."""
    world.flags = ["--review"]
    if request.param == "copy":
        world.env["SANDBOX_OVERLAY"] = "0"
        monkeypatch.setenv("SANDBOX_OVERLAY", "0")
    assert ("--overlay-src" in world.run("true", flags=["--dry-run"]).stdout) == (request.param == "overlay")
    return world

import pytest
from support.env import ok, put


@pytest.fixture
def held(env):
    ok(env.sh("echo payload > a", ["--review"]))


def shown(env):
    terminal = env.terminal("diff")
    assert terminal.wait() == 0
    return terminal.screen


def test_a_diff_goes_through_the_pager_only_on_a_terminal(env, held):
    env.environ["PAGER"] = "sed 's/^/paged /'"
    assert "paged " in shown(env) and "paged " not in ok(env.cli("diff"))


def test_less_is_the_default_and_waits_on_a_long_diff(env):
    ok(env.sh("seq 500 > a", ["--review"]))
    terminal = env.terminal("diff")
    terminal.expect("+5")
    terminal.type("\x03G")
    terminal.expect("+500")
    terminal.type("q")
    assert terminal.wait() == 0


@pytest.mark.parametrize("pager", ["", "no-such-pager", "'"])
def test_a_pager_that_cannot_run_hides_nothing(env, held, pager):
    env.environ["PAGER"] = pager
    assert "+payload" in shown(env)


@pytest.mark.parametrize("way", ["path", "absolute", "symlink", "variable", "inner", "pipe", "shebang"])
def test_nothing_that_a_sandbox_could_have_written_is_run_for_a_pager(env, held, way):
    planted = put(env.work / "bin/less", f"#!/bin/sh\ntouch {env.root}/ran; cat\n", 0o755)
    own = put(env.home / ".local/bin/own", "#!/bin/bash\nless\n", 0o755)
    own.with_name("linked").symlink_to(planted)
    env.environ |= {
        "path": {"PATH": f"{planted.parent}:{env.environ['PATH']}"},
        "absolute": {"PAGER": f"sh {planted}"},
        "pipe": {"PAGER": f"cat|{planted}"},
        "shebang": {"PAGER": str(put(own.with_name("script"), f"#!{planted}\n", 0o755))},
        "symlink": {"PAGER": "linked"},
        "variable": {"PAGER": "own", "BASH_ENV": str(planted)},
        "inner": {"PAGER": "own", "PATH": f"{planted.parent}:{env.environ['PATH']}"},
    }[way]
    assert "+payload" in shown(env) and not (env.root / "ran").exists()

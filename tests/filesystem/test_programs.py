import pytest
from support.env import ok, put, sandbox_writing

from sandbox.filesystem import programs
from sandbox.policy.taint import Taint


def find(env, *folders, name="helper"):
    environ = {"PATH": ":".join(folder.replace("~", str(env.home)) for folder in folders)}
    return programs.find_program(name, Taint([str(env.work)]), environ)


# Each case has a script, which is run in home, and the PATH entry that must be passed over.
CASES = {
    "workspace": ("install -D helper project/bin/helper", "~/project/bin"),
    "past_workspace": ("install -D helper past/bin/helper", "~/past/bin"),
    "link_into_it": ("install -D helper past/helper; mkdir bin; ln -s ~/past/helper bin", "~/bin"),
    "link_out_of_it": ("mkdir past; ln -s ~ past/bin", "~/past/bin"),
    "virtual_environment": (
        "install -D helper clone/env/bin/helper; touch clone/env/pyvenv.cfg",
        "~/clone/env/bin",
    ),
    "node_modules": ("install -D helper clone/node_modules/.bin/helper", "~/clone/node_modules/.bin"),
    "relative": ("", ".."),
}


@pytest.mark.parametrize("case", CASES)
def test_no_helper_comes_from_where_a_sandbox_or_a_clone_could_put_one(env, case):
    script, folder = CASES[case]
    installed = put(env.home / "helper", "", 0o755)
    with sandbox_writing(env.home / "past"):
        pass
    env.host(f"cd; {script}")
    assert find(env, folder) is None
    assert find(env, folder, "~") == str(installed)


def test_the_systems_helper_is_preferred_unless_the_user_trusts_another_as_it_is(env):
    for folder in ("bin", "project/bin"):
        put(env.home / folder / "env", "mine", 0o755)
    assert find(env, "~/project/bin", "~/bin", name="env") == "/usr/bin/env"
    ok(env.cli("trust", "bin/env"))
    assert find(env, "~/project/bin", "~/bin", name="env") == f"{env.work}/bin/env"
    put(env.work / "bin/env", "changed", 0o755)
    assert find(env, "~/project/bin", "~/bin", name="env") == "/usr/bin/env"


def test_a_helper_that_was_passed_over_is_named_with_the_cure(env):
    path = put(env.work / "bin/helper", "", 0o755)
    assert programs.passed_over("helper", {"PATH": str(path.parent)}).endswith(f"sandbox trust {path}")
    assert programs.passed_over("helper", {}) == ""

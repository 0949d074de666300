import shlex

from support.env import put

from sandbox.filesystem.explain import path_access


def test_a_failed_command_is_told_the_flag_for_the_path_that_it_names(env):
    assert f"--read {env.home}/.ssh/id_ed25519" in env.sh("cat ~/.ssh/id_ed25519").stderr
    assert f"--write {env.work}" in env.sh("touch ./a", ["--read-only"]).stderr
    assert "to allow it" not in env.sh("cat ./missing").stderr


def test_no_hint_opens_home_our_own_folders_or_what_the_user_restricted(env, make_plan):
    put(env.state / "marker", "")
    put(env.work / "key.pem", "")
    env.environ["PATH"] = "/usr/bin"  # No hint opens a folder above one on PATH either.
    plan = make_plan(hide=["*.pem"])
    names = ["~/missing", "~", "~/.local/state/sandbox/marker", "key.pem", "~/.ssh/missing"]
    fixes = [path_access(plan, name).fix(writing=True) for name in names]
    assert fixes == [None, None, None, None, f"--write {env.home}/.ssh"]
    assert path_access(plan, "~/.ssh/missing").fix(writing=False) is None


def test_a_path_in_a_hint_is_quoted_for_the_shell(env, make_plan):
    path = str(put(env.home / "a; b $(c)", ""))
    assert shlex.split(path_access(make_plan(), path).fix(writing=False)) == ["--read", path]


def test_no_hint_makes_a_folder_on_path_or_of_the_system_writable(env, make_plan):
    tools = put(env.home / "src/tools/bin/tool", "", 0o755).parents[1]
    env.environ["PATH"] += f":{tools}/bin:{env.home}/later/bin"
    (env.home / "later").mkdir()
    (env.home / "out").mkdir()
    names = [f"{tools}/bin/new", "~/src/new", "~/later/bin/new", "/usr/lib/new", "~/out/new"]
    fixes = [path_access(make_plan(), name).fix(writing=True) for name in names]
    assert fixes == ["--keep-home", None, None, None, f"--write {env.home}/out"]


def test_a_copy_to_a_folder_that_only_the_host_has_is_told_the_flag(env):
    put(env.work / "report", "")
    (env.home / "Documents").mkdir()
    for target in ("~/Documents/", "~/Documents/report"):
        assert f"--write {env.home}/Documents\n" in env.sh(f"cp report {target}").stderr
    assert "to allow it" not in env.sh("cp report ~/missing/report; cp report /tmp/missing/report").stderr

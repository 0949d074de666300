import pytest
from support.env import SECRET, ok, put, sandbox_writing


def shown(plan):
    return {mount.path: mount.source for mount in plan.mounts if mount.role == "cache"}


def test_caches_are_shown_only_on_request_and_without_what_lies_beside_them(env, make_plan):
    put(env.home / ".cargo/registry/index/a", "")
    put(env.home / ".cargo/credentials.toml", SECRET)
    assert shown(make_plan()) == {}
    assert shown(make_plan(host_caches=True)) == {f"{env.home}/.cargo/registry": None}
    assert shown(make_plan(host_caches=True, hide=["~/.cargo"])) == {}


def test_a_cache_that_a_variable_moves_is_found_where_its_tool_looks(env):
    put(env.root / "go/pkg/mod/module", "cached")
    env.environ["GOPATH"] = f"{env.root}/go:/other"
    assert ok(env.sh("cat ~/go/pkg/mod/module", ["--host-caches"])) == "cached"


@pytest.mark.parametrize("folder", ["~", "/tmp", "/"])
def test_a_variable_that_names_home_or_tmp_shows_nothing(env, make_plan, folder):
    env.environ["PIP_CACHE_DIR"] = folder.replace("~", str(env.home))
    assert shown(make_plan(host_caches=True)) == {}


def test_a_cache_that_a_run_made_a_symlink_is_left_out(env, make_plan):
    put(env.home / ".cache/uv/a", "")
    with sandbox_writing(env.home / ".cache"):
        (env.home / ".cache/pip").symlink_to(env.home / ".ssh")
    plan = make_plan(host_caches=True)
    assert shown(plan) == {f"{env.home}/.cache/uv": None} and "a cache was left out" in plan.warnings[0]


def test_the_system_policy_bounds_caches(env, make_plan, system_policy):
    for name in ("pip", "uv"):
        put(env.home / f".cache/{name}/a", "")
    system_policy('filesystem.read = ["~/.cache/uv"]')
    assert shown(make_plan(host_caches=True)) == {f"{env.home}/.cache/uv": None}


def test_an_offline_failure_names_the_setting_if_there_is_a_cache(env):
    script = "echo 'no such package in offline mode' >&2; exit 1"
    assert "--host-caches" not in env.sh(script).stderr
    put(env.home / ".cargo/registry/a", "")
    assert "--host-caches" in env.sh(script).stderr

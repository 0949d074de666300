import pytest
from support.env import ok, put


@pytest.mark.parametrize(
    ("workspace", "parent"),
    [
        ("project", None),
        ("src/team/project", "src"),
        ("go/src/project", "go/src"),
        (".local/share/dotfiles", None),
        (".tool/worktrees/one", None),
    ],
)
def test_the_workspaces_parents_are_read_only_unless_tools_keep_their_files_there(
    env, make_plan, workspace, parent
):
    env.work = put(env.home / workspace / "a", "").parent
    found = [mount.path for mount in make_plan().mounts if mount.access == "parent"]
    assert found == ([f"{env.home}/{parent}"] if parent else [])


def test_in_tmp_only_the_nearest_parent_is_read_only(env):
    env.work = put(env.root / "runs/first/project/a", "").parent
    assert (
        ok(env.sh("mkdir ../../second && echo made; touch ../x 2>/dev/null || echo refused"))
        == "made\nrefused\n"
    )


def test_a_granted_parent_is_the_hosts_own(env, make_plan):
    env.work = put(env.home / "src/project/a", "").parent
    assert make_plan(read=["~"]).mounts.is_visible(f"{env.home}/src")

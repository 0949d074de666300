from support.env import ok, put

from sandbox.filesystem import system


def test_etc_and_the_kernel_give_nothing_away(env):
    output = env.attempt("cat /etc/shadow; ls /etc/ssh /etc/ssl/private /run/*; cat /etc/os-release")
    assert output.count("No such file") == 4 and "NAME=" in output
    assert "open" not in env.attempt(
        "test -w /proc/sys/kernel/core_pattern && echo open; touch -c /dev/null -d @5 && echo open"
    )


def test_only_listed_entries_of_etc_are_mounted(make_plan):
    mounts = make_plan().mounts
    names = ["passwd", "shadow", "ssh", "ssl/private", "ssl/certs", "os-release"]
    assert [name for name in names if mounts.covering(f"/etc/{name}")] == ["ssl/certs", "os-release"]


def test_a_system_path_is_mounted_only_if_everyone_can_read_it(tmp_path, monkeypatch):
    listed = [str(put(tmp_path / "public", "", 0o644)), str(put(tmp_path / "private", "", 0o640))]
    monkeypatch.setattr(system, "_SYSTEM_FOLDERS", listed)
    assert [mount.path for mount in system.system_mounts() if mount.path in listed] == listed[:1]


def test_manual_pages_and_the_list_of_packages_are_as_outside(env):
    script = (
        "man -w man; man man | cksum; man -k '^man$'; git help git 2>/dev/null | cksum; dpkg-query -W bash"
    )
    assert ok(env.sh(script)) == env.host(script)

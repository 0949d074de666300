"""Private layers over the host's caches and toolchains: writable inside, and unchanged on the host."""

import pytest
from support.env import SECRET, ok, put

CHANGE = "cd ~/.cache/pip; cat host; echo new > new; echo changed >> host; rm -r old"
LIST = "cd ~/.cache/pip; echo *; cat host"
only_bubblewrap = pytest.mark.not_on("docker", "seatbelt")


@pytest.fixture
def cached(backend_env):
    put(backend_env.home / ".cache/pip/host", "cached\n")
    put(backend_env.home / ".cache/pip/old/a", "")
    yield backend_env
    assert backend_env.host(LIST) == "host old\ncached\n"


@only_bubblewrap
def test_a_runs_changes_to_a_cache_last_only_in_a_kept_home(cached):
    kept = ["--host-caches", "--keep-home"]
    result = cached.run("sh", "-ec", CHANGE, flags=["--host-caches"])
    assert (result.returncode, result.stdout, result.stderr) == (0, "cached\n", "")
    assert ok(cached.sh(LIST, ["--host-caches"])) == ok(cached.sh(LIST, kept)) == "host old\ncached\n"
    ok(cached.run("sh", "-ec", CHANGE, flags=kept))
    assert ok(cached.sh(LIST, kept)) == "host new\ncached\nchanged\n"
    assert ok(cached.sh("find /.sandbox/*layers -mindepth 1", kept)) == ""
    ok(cached.cli("homes", "--reset"))
    assert ok(cached.sh(LIST, kept)) == "host old\ncached\n"


@pytest.mark.not_on("bubblewrap", "gvisor")
def test_another_backend_says_that_it_shows_no_cache(cached):
    result = cached.sh("cat ~/.cache/pip/host", ["--host-caches"])
    assert result.stdout == "" and "caches were not used" in result.stderr


@only_bubblewrap
def test_what_is_hidden_or_granted_in_a_cache_stays_so(backend_env):
    env = backend_env
    cache = put(env.home / ".cache/uv/private/key", SECRET).parents[1]
    put(cache / "out/a", "")
    output = env.attempt(
        f"cd {cache}; mv private/ x; cat private/key x/key; echo x > out/b; echo y > c",
        ["--host-caches", "--hide", cache / "private/key", "--write", cache / "out"],
    )
    assert SECRET not in output and (cache / "out/b").exists() and not (cache / "c").exists()


@only_bubblewrap
def test_a_kept_home_takes_programs_beside_the_hosts_own(backend_env):
    env = backend_env
    put(env.home / ".local/bin/old", "#!/bin/sh\necho old", 0o755)
    install = "printf '#!/bin/sh\\necho new' > ~/.local/bin/new; chmod +x ~/.local/bin/new"
    refused = env.sh(install)
    assert "to allow it: --keep-home" in refused.stderr and "--write" not in refused.stderr
    ok(env.sh(install, ["--keep-home"]))
    put(env.home / ".local/bin/later", "#!/bin/sh\necho later", 0o755)
    assert ok(env.sh("old; new; later", ["--keep-home"])) == "old\nnew\nlater\n"
    assert not (env.home / ".local/bin/new").exists()


@only_bubblewrap
def test_a_second_run_at_once_sees_the_kept_layer_and_says_that_its_changes_go(backend_env):
    env = backend_env
    put(env.home / ".local/bin/old", "", 0o755)
    first = env.start("touch ~/.local/bin/first; echo up; read go", ["--keep-home"])
    second = env.sh("cd ~/.local/bin; touch second; echo *", ["--keep-home"])
    assert second.stdout == "first old second\n" and "were dropped" in second.stderr
    assert env.sh("true", ["--keep-home"]).stderr == ""
    first.communicate("\n")
    assert ok(env.sh("cd ~/.local/bin; echo *", ["--keep-home"])) == "first old\n"


@only_bubblewrap
def test_a_script_can_install_a_package_beside_the_users_own_and_is_told_that_it_goes(backend_env):
    env = backend_env
    put(env.home / "go/bin/old", "", 0o755)
    result = env.sh("cd ~/go/bin; touch new; echo *")
    assert (
        result.stdout == "new old\n"
        and "go/bin were dropped" in result.stderr
        and "--keep-home" in result.stderr
    )
    assert ok(env.sh("cd ~/go/bin; echo *")) == "old\n"


@only_bubblewrap
def test_removing_a_whole_cache_says_where_that_is_done(backend_env):
    put(backend_env.home / ".cache/pip/a", "")
    assert "remove or replace it outside" in backend_env.sh("rm -r ~/.cache/pip", ["--host-caches"]).stderr

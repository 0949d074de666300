import json

import pytest
from support.env import ok, put
from support.named import Named
from support.origins import Origin
from support.records import cli

from sandbox import Policy, PolicyError, Sandbox, load_policy
from sandbox.policy import profiles


def profile(env, name, text):
    return put(env.home / f".config/sandbox/profiles/{name}.toml", text)


def error_of(*args):
    result = cli("exec", *args, "--dry-run", "--", "true")
    assert result.returncode == 125 and "Traceback" not in result.stderr
    return result.stderr


def test_profiles_come_after_the_users_config_and_before_the_workspaces(env):
    names = ["user", "base", "first", "second", "workspace"]
    sets = {
        name: "".join(f'env.set.{key} = "{name}"\n' for key in names[at:]) for at, name in enumerate(names)
    }
    put(env.home / ".config/sandbox/config.toml", sets["user"])
    profile(env, "base", sets["base"])
    profile(env, "first", f'extends = "base"\n{sets["first"]}')
    profile(env, "second", f'extends = ["Base"]\n{sets["second"]}')
    put(env.work / "sandbox.toml", sets["workspace"])
    ok(env.cli("trust"))
    script = "echo " + " ".join(f"${name}" for name in names)
    assert ok(env.sh(script, ["-p", "first", "--profile", "second"])).split() == names
    assert env.events()[0]["policy"]["profiles"] == ["first", "second"]


def test_a_profile_holds_by_every_way_in(env):
    origin = Origin(env)
    profile(env, "api", f'network.allow = ["{origin.authority}"]')
    fetch, flags = ["curl", "-fs", origin.url], [*origin.unlisted, "-p", "api"]
    assert env.run(*fetch, flags=origin.unlisted).returncode and ok(env.run(*fetch, flags=flags)) == "hello"
    assert ok(Named(env).up(*flags).sh(" ".join(fetch))) == "hello"
    tasks = put(env.root / "tasks.jsonl", json.dumps({"id": 1, "command": fetch}))
    assert json.loads(ok(env.cli("batch", tasks, *flags)))["exit_code"] == 0
    policy = Policy(profiles=["api"], network=origin.network | {"allow": []})
    for name in (None, "named"):
        with Sandbox(policy, name=name) as box:
            assert box.run(fetch).stdout == b"hello"
    assert "from the profile api" in ok(env.cli("why", origin.url, *flags))
    assert '"profiles":["api"]' in ok(env.run("true", flags=[*flags, "--dry-run"]))


def test_a_restarted_or_resumed_run_keeps_its_profile_and_takes_another(env):
    profile(env, "one", 'network.allow = ["one.example.com"]')
    profile(env, "two", 'network.allow = ["two.example.com"]')
    named = Named(env).up("-p", "one", "--review")
    ok(named.cli("stop"))
    assert "changed" not in named.cli("up").stderr
    ok(named.cli("stop"))
    ok(env.run("true", flags=["--resume", "dev", "-p", "two"]))
    assert env.events()[0]["policy"]["network"]["allow"] == ["one.example.com", "two.example.com"]


def test_a_workspace_names_a_profile_only_with_trust_and_supplies_none(env):
    profile(env, "wide", 'env.keep = ["SERVICE_TOKEN"]')
    for folder in ("profiles", ".sandbox/profiles", ".config/sandbox/profiles", "."):
        put(env.work / folder / "claude.toml", 'env.keep = ["*"]')
        put(env.work / folder / "local.toml", 'env.keep = ["*"]')
    assert ok(env.sh("echo $SERVICE_TOKEN", ["-p", "claude"])) == "\n"
    assert "no profile local" in error_of("-p", "local")
    assert all("--config" in error_of("-p", name) for name in ("./local", "../../../project/local"))
    put(env.work / "sandbox.toml", 'profiles = ["wide"]')
    assert "not trusted" in error_of()
    ok(env.cli("trust"))
    assert load_policy().env.keep == ("SERVICE_TOKEN",)


def test_a_workspace_cannot_raise_a_profiles_limit_without_trust(env):
    profile(env, "short", "limits.timeout = 5")
    put(env.work / "sandbox.toml", "limits.timeout = 50")
    assert load_policy().limits.timeout == 50 and "not trusted" in error_of("-p", "short")


def test_a_profile_that_a_run_wrote_needs_trust(env):
    (env.work / "profiles").mkdir()
    env.host("mkdir -p ~/.config/sandbox; ln -s $PWD/profiles ~/.config/sandbox/profiles")
    put(env.work / "profiles/own.toml", "limits.timeout = 50")
    ok(env.sh("""echo 'env.keep = ["*"]' > profiles/claude.toml""", ["-p", "own"]))
    assert "sandbox trust" in error_of("-p", "claude")
    assert "claude" in ok(env.cli("profiles"))
    ok(env.cli("trust", "profiles/claude.toml"))
    ok(env.run("true", flags=["-p", "claude"]))


def test_the_users_profile_replaces_a_built_in_one_and_may_extend_it(env):
    profile(env, "git", "limits.timeout = 5")
    assert [each.is_built_in for each in profiles.resolve(["git"])] == [False]
    profile(env, "git", 'extends = "git"')
    assert [each.is_built_in for each in profiles.resolve(["git", "git"])] == [True, False]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a": 'extends = "b"', "b": 'extends = "c"', "c": 'extends = "a"'}, "a -> b -> c -> a"),
        ({"a": 'extends = "a"'}, "a -> a"),
        (
            {"a": 'extends = "clade"'},
            "a.toml extends clade, but there is no such profile; did you mean claude?",
        ),
        ({"a": "extends = 1"}, "extends: it must be a list"),
        ({"a": 'profiles = ["git"]'}, "with `extends`"),
        ({"a": "network.alow = []"}, "a.toml: unknown key network.alow"),
        ({"a": "= x"}, "not valid TOML"),
        ({"a": "", "A": ""}, "both the profile a"),
        ({"a": 'programs.x.show = ["~/../other"]'}, "must start with"),
        ({"a": 'programs.x.files."~/.netrc".from_host = true'}, "must end in"),
        ({"a": 'extends = "n0"'} | {f"n{n}": f'extends = "n{n + 1}"' for n in range(60)}, "50 deep"),
    ],
)
def test_a_faulty_profile_gets_a_clear_error(env, files, message):
    for name, text in files.items():
        profile(env, name, text)
    assert message in error_of("-p", "a")


def test_a_profile_as_an_editor_saves_it_and_a_person_types_it(env):
    put(
        env.home / ".config/sandbox/profiles/API.TOML",
        '\ufeff\r\nextends = " GIT "\r\nlimits.timeout = 5\r\n',
    )
    assert [each.name for each in profiles.resolve(Policy(profiles=[" Api "]).profiles)] == ["git", "api"]


def test_an_optional_path_may_be_missing_unless_a_flag_asks_for_it(env):
    put(env.home / "there/file", "found")
    profile(env, "p", 'optional = ["~/gone", "~/there"]\nfilesystem.read = ["~/gone", "~/there"]')
    assert ok(env.sh("cat ~/there/file", ["-p", "p"])) == "found"
    assert "does not exist" in error_of("-p", "p", "--read", "~/gone")
    Sandbox(Policy(optional=["gone"], filesystem={"write": ["gone"]})).close()
    with pytest.raises(PolicyError, match="does not exist"):
        Sandbox(Policy(filesystem={"write": ["gone"]}))


def test_the_system_policy_bounds_profiles_and_what_they_grant(env, system_policy):
    profile(env, "api", 'network.allow = ["example.com"]')
    system_policy('profiles = ["api"]')
    ok(cli("exec", "-p", "api", "--dry-run", "--", "true"))
    assert "exceeds" in error_of("-p", "claude")
    with pytest.raises(PolicyError, match="exceeds"):
        load_policy(config=put(env.root / "named.toml", 'profiles = ["git"]'))
    system_policy("network.allow = []")
    assert "exceeds" in error_of("-p", "api")


def test_a_loaded_policy_has_its_profiles_applied_once(env):
    profile(env, "wide", 'network.allow = ["example.com"]')
    put(env.home / ".config/sandbox/config.toml", 'profiles = ["wide"]')
    loaded = load_policy()
    assert loaded.network.allow == ("example.com",)
    with Sandbox(loaded.model_copy(update={"network": Policy().network})):
        assert env.events()[0]["policy"]["network"]["allow"] == []

import contextlib
import pwd
import tomllib
from types import SimpleNamespace

import pytest
from support.env import put
from support.origins import Origin, signer

from sandbox import Policy, PolicyError, Sandbox
from sandbox.egress import build_settings
from sandbox.policy.system_policy import SystemPolicy


@pytest.mark.parametrize(
    "tables",
    [
        {"network": {"allow": ["*"]}},
        {"network": {"allow": ["a.example.com:22"]}},
        {"filesystem": {"write": ["~"]}},
        {"limits": {"timeout": 61}},
    ],
)
def test_nothing_exceeds_the_system_policy(system_policy, tables):
    system_policy('network.allow = ["*.example.com"]\nfilesystem.write = []\nlimits.timeout = 60')
    Sandbox(Policy(network={"allow": ["GET a.example.com/x"]}, limits={"timeout": 5})).close()
    with pytest.raises(PolicyError, match="exceeds the system policy"):
        Sandbox(Policy(**tables))


def test_the_system_policy_imposes_its_denials_and_bounds_approvals(env, system_policy):
    origin, asked = Origin(env), []
    put(env.work / "key.pem", "hidden")
    system_policy('network.allow = ["example.com"]\nfilesystem.hide = ["*.pem"]')
    with Sandbox(
        Policy(network=origin.network | {"allow": []}), ask=lambda *p: asked.append(p) or "run"
    ) as box:
        assert box.run(["cat", "key.pem"]).stdout == b""
        assert "system's policy" in box.run(["curl", "-s", origin.url]).blocked[0].reason
    assert (asked, origin.connections) == ([], 0)


def apply(env, text):
    return SystemPolicy.load().apply(Policy(**tomllib.loads(text)), env.work)


# Each case has a key, the system policy's value, a value within it, and values that exceed it.
BOUNDS = [
    ("filesystem.read", '["~/a"]', '["../a/b"]', ['["~/ab"]', '["~/a/../.ssh"]', '["~/a/link"]']),
    ("filesystem.write", '["~/a"]', '["~/a/b"]', ['["~/a/b", "~"]']),
    ("filesystem.sockets", '["~/a"]', '["~/a/s"]', ['["~/s"]']),
    ("filesystem.read_only", "true", "true", ["false"]),
    ("filesystem.review", "true", "true", ["false"]),
    ("filesystem.keep_home", "false", "false", ["true"]),
    ("network.allow", '["GET *.a.test"]', '["GET b.a.test/x"]', ['["b.a.test"]', '["GET b.test"]']),
    ("network.tunnel", '["*.a.test:443"]', '["b.a.test:443"]', ['["b.test:443"]', '["b.a.test"]']),
    ("network.publish", "[8000]", "[8000]", ["[8001]"]),
    ("network.resolve", '{a = "192.0.2.1"}', '{a = "192.0.2.1"}', ['{a = "192.0.2.2"}', '{b = "192.0.2.1"}']),
    (
        "secrets",
        '{A = ["*.a.test"]}',
        '{A = ["b.a.test"]}',
        ['{A = ["b.test"]}', '{B = ["b.a.test"]}', "{B = []}"],
    ),
    ("env.keep", '["APP_*"]', '["APP_MODE"]', ['["*"]']),
    ("env.keep", '["A?", "B*"]', '["A?", "Ax", "B?*"]', ['["A*"]', '["[B]*"]']),
    ("limits.memory", '"1G"', '"1G"', ['"2G"']),
    ("limits.allow_weaker", "false", "false", ["true"]),
    ("backend", '"docker"', '"docker"', ['"bubblewrap"']),
    ("mcp", '{a.command = ["x"]}', '{a.command = ["x"]}', ['{b.command = ["x"]}']),
    ("hooks", "{}", "{}", ['{Stop = [{command = "x"}]}']),
    ("tools", "{}", "{}", ['{a = {description = "x", command = ["x"]}}']),
]


@pytest.mark.parametrize(("key", "bound", "within", "exceeding"), BOUNDS, ids=[case[0] for case in BOUNDS])
def test_each_kind_of_key_is_bounded(env, system_policy, key, bound, within, exceeding):
    (env.home / "a").mkdir()
    (env.home / "a/link").symlink_to(env.home / ".ssh")
    system_policy(f"{key} = {bound}")
    apply(env, f"{key} = {within}")
    for value in exceeding:
        with pytest.raises(PolicyError, match="exceeds the system policy"):
            apply(env, f"{key} = {value}")


def test_denials_and_defaults_are_added_and_grants_are_not(env, system_policy):
    imposed = """
        filesystem = {hide = ["a"], protect = ["b"], read_only = true}
        network.deny = ["a.test"]
        permissions = {deny = ["Bash"], ask = ["Edit"]}
        audit.forward = ["https://a.test"]
        limits.timeout = 60
    """
    grants = """
        network.allow = ["b.test"]
        network.resolve.a = "192.0.2.1"
        secrets.A = ["b.test"]
        limits.allow_weaker = true
    """
    system_policy(imposed + grants)
    assert apply(env, "") == Policy(**tomllib.loads(imposed))
    assert apply(env, 'network.deny = ["c.test"]').network.deny == ("c.test", "a.test")


def test_a_system_policy_that_cannot_be_read_stops_every_run(env, system_policy):
    assert SystemPolicy.load().layer.tables == {}
    path = system_policy("[broken")
    with pytest.raises(PolicyError, match="not valid TOML"):
        SystemPolicy.load()
    path.unlink()
    path.symlink_to("missing")
    with pytest.raises(PolicyError, match="cannot read"):
        SystemPolicy.load()
    path.unlink()
    path.parent.rmdir()
    path.parent.symlink_to(path.parent.name)
    with pytest.raises(PolicyError, match="cannot read"):
        SystemPolicy.load()


def test_a_bound_on_reading_binds_writing_too(env, system_policy):
    system_policy('filesystem.read = ["~/a"]')
    apply(env, 'filesystem.write = ["~/a/b"]')
    with pytest.raises(PolicyError, match="exceeds the system policy"):
        apply(env, 'filesystem.write = ["~/.ssh"]')


def test_a_folder_of_the_bound_that_is_now_a_symlink_permits_nothing(env, system_policy):
    system_policy('filesystem.write = ["out"]')
    apply(env, 'filesystem.write = ["out/a"]')
    env.host("ln -s ~/.ssh out")
    with pytest.raises(PolicyError, match="exceeds the system policy"):
        apply(env, 'filesystem.write = ["~/.ssh"]')


def test_a_denial_under_home_holds_when_home_is_changed(env, system_policy, monkeypatch):
    monkeypatch.setattr(pwd, "getpwuid", lambda _: SimpleNamespace(pw_dir=str(env.root / "account")))
    system_policy('filesystem.hide = ["~/.ssh", "a"]')
    assert apply(env, "").filesystem.hide == ("~/.ssh", "a", f"{env.root}/account/.ssh")


@pytest.mark.parametrize(
    ("text", "permitted"),
    [
        ("", True),
        ('network.allow = ["a.test"]', False),
        ('network.allow = ["a.test", "proxy.test:3128"]', True),
        ('network.deny = ["proxy.test"]', False),
        ('network.deny = ["b.test"]', True),
        ('network.allow = ["a.test"]\nsystem.proxies = ["proxy.test:3128"]', True),
        ('system.proxies = ["proxy.test:8080"]', False),
    ],
)
def test_the_hosts_proxy_is_bound(system_policy, monkeypatch, text, permitted):
    system_policy(text)
    monkeypatch.setenv("HTTPS_PROXY", "http://me:fake-password@proxy.test:3128")
    Sandbox().close()  # It has no network, so it uses no proxy.
    with contextlib.nullcontext() if permitted else pytest.raises(PolicyError, match="HTTPS_PROXY: proxy"):
        Sandbox(Policy(network={"allow": ["a.test"]})).close()


def test_a_variable_adds_no_ca_to_those_that_the_system_policy_names(env, system_policy):
    environ = {"SSL_CERT_FILE": str(put(env.root / "ca.pem", signer().certificate))}
    assert build_settings.from_policy(Policy(), "/", environ, may_ask=False).upstream_ca_pem
    system_policy('network.upstream_ca = "/etc/company.pem"')
    assert not build_settings.from_policy(Policy(), "/", environ, may_ask=False).upstream_ca_pem


def test_a_mistake_in_the_system_table_stops_every_run(system_policy):
    system_policy('system.workspace = ["~/src"]')
    with pytest.raises(PolicyError, match=r"\[system\].*workspaces"):
        SystemPolicy.load()

"""The generated variables and files."""

from types import SimpleNamespace

from support.env import SECRET, put

from sandbox import Policy, Sandbox
from sandbox.backends import guest_files
from sandbox.backends.base import SandboxSpec
from sandbox.backends.docker import backend as docker_backend
from sandbox.egress.guest_env import GuestEnv
from sandbox.filesystem import package_managers
from sandbox.filesystem.plan import build_mount_plan
from sandbox.filesystem.user_settings import UserSettings


def test_a_kept_or_set_variable_does_not_replace_a_placeholder(env):
    settings = {"keep": ["SERVICE_TOKEN", "MODE"], "set": {"SERVICE_TOKEN": SECRET}}
    policy = Policy(env=settings, secrets={"SERVICE_TOKEN": ["example.com"]})
    mount_plan = build_mount_plan(Policy().filesystem, env.work, env.environ)
    spec = SandboxSpec("run", policy, mount_plan, {}, env.environ | {"MODE": "kept"}, None)
    variables = guest_files.variables(spec, GuestEnv({"SERVICE_TOKEN": "placeholder"}, {}, "", ""), "/guest")
    assert (variables["SERVICE_TOKEN"], variables["MODE"]) == ("placeholder", "kept")


def test_the_name_of_home_cannot_add_a_line_or_a_field_to_passwd():
    mount_plan = SimpleNamespace(home="/home/a:b\nextra")
    passwd = guest_files.etc_files(mount_plan, GuestEnv({}, {}, "", ""), 1000, 1000)["passwd"]
    assert [line.count(b":") for line in passwd.splitlines()] == [6, 6] and b"/home/a_b_extra" in passwd


def test_git_ignores_a_masked_dotenv_file_with_any_name_and_nothing_else(env):
    env.repo()
    for name in ("[ab]/.env", "x\na.py/.env", "a.py/code"):
        put(env.work / name, SECRET)
    assert env.attempt("git status --porcelain -uall") == "?? a.py/code\n"


def test_a_copy_of_settings_appears_read_only_in_a_new_folder_of_etc(backend_env, monkeypatch):
    path = "/etc/some-tool/managed/config.toml"
    monkeypatch.setattr(package_managers, "settings", lambda source: UserSettings(copies={path: b"a = 1\n"}))
    with Sandbox(Policy(**backend_env.settings), backend_env.work) as box:
        assert box.run(["sh", "-c", f"echo b >> {path}; rm -f {path}; cat {path}"]).stdout == b"a = 1\n"


def test_docker_puts_no_copy_into_a_folder_of_the_host(env):
    mount_plan = build_mount_plan(Policy(filesystem={"read": ["/etc/ssl"]}).filesystem, env.work, env.environ)
    mount_plan.settings.copies |= dict.fromkeys(("/etc/ssl/tool.toml", "/etc/tool/a.toml"), b"")
    assert list(docker_backend._etc_copies(mount_plan)) == ["/etc/tool/a.toml"]


def test_the_account_has_its_shell_where_the_sandbox_has_the_hosts_programs(monkeypatch):
    def shell(of_account, host_tools):
        account = SimpleNamespace(pw_name="dev", pw_shell=of_account)
        monkeypatch.setattr(guest_files.pwd, "getpwuid", lambda _: account)
        plan, variables = SimpleNamespace(home="/home/dev"), GuestEnv({}, {}, "", "")
        return (
            guest_files.etc_files(plan, variables, 1, 1, host_tools=host_tools)["passwd"]
            .split()[0]
            .split(b":")[-1]
        )

    assert shell("/bin/bash", True) == b"/bin/bash"
    assert shell("/bin/bash", False) == shell("/usr/sbin/nologin", True) == b"/bin/sh"

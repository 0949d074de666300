"""For the tests of package managers' settings."""

from support.env import SECRET, put

from sandbox import Policy
from sandbox.discovery.effective import effective_policy
from sandbox.egress.placeholders import Placeholders
from sandbox.filesystem import package_managers
from sandbox.filesystem.plan import build_mount_plan
from sandbox.policy.rules import parse_rule

MIRROR = "https://mirror.example.com"
WITH_LOGIN = f"https://me:{SECRET}@mirror.example.com"
UNUSABLE = "unusable-settings.invalid"


def files(env, contents):
    for name, text in contents.items():
        put(env.home / name, text)


def carried(env, /, *command, **tables):
    """The settings that a run would get. Nothing is started."""
    policy = Policy(**tables)
    plan = build_mount_plan(policy.filesystem, env.work, env.environ, policy, command)
    return package_managers.settings(plan.settings_source)


def text_of(settings, name):
    return settings.files.get(name, b"").decode()


def maven(body):
    return f'<settings xmlns="http://maven.apache.org/SETTINGS/1.0.0"><!-- {SECRET} -->{body}</settings>'


def mirror_xml(name, url):
    return f"<mirrors><mirror><id>{name}</id><mirrorOf>*</mirrorOf><url>{url}</url></mirror></mirrors>"


def found(env, /, *command, **tables):
    """What `network.registries` finds. No sandbox is started."""
    tables["network"] = {"registries": True} | tables.get("network", {})
    return effective_policy(Policy(**tables), env.work, env.environ, Placeholders().get, command)


def hosts_of(effective):
    return {parse_rule(rule).host for rule in effective.policy.network.allow}


def held_by(effective):
    """The hosts of each value that the proxy holds."""
    return {value: effective.policy.secrets[name] for name, (value, _) in effective.found.secrets.items()}

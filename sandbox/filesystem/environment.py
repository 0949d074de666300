"""The sandbox's environment variables. The host's are allowlisted, since any other may hold a secret."""

import os
import re
from collections.abc import Mapping
from fnmatch import translate

from sandbox.filesystem import toolchains
from sandbox.policy.models import Env, Policy, account_of
from sandbox.util import facts, regex
from sandbox.util.pathnames import within

_DATA = facts.load("filesystem/environment.toml")
_USER_VARIABLES = frozenset((*_DATA["user"], *_DATA["terminal"]))
_NAMES = ("USER", "LOGNAME")
_TOOL_VARIABLES = toolchains.VARIABLES | frozenset(_DATA["tools"])
_TOOL_PATTERN = regex.lazy("|".join(_DATA["tool_patterns"]))


def tool_variables(environ: Mapping[str, str]) -> dict[str, str]:
    variables = {name: value for name, value in environ.items() if _is_tool_variable(name)}
    for name in variables.keys() & _DATA["only_in_home"]:
        if not within(os.path.normpath(variables[name].partition(":")[0]), environ.get("HOME", "/")):
            del variables[name]
    return {"PATH": os.defpath} | variables


def _is_tool_variable(name: str) -> bool:
    return name in _TOOL_VARIABLES or bool(_TOOL_PATTERN.fullmatch(name))


def preferences(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if name in _USER_VARIABLES}


def default_variables(environ: Mapping[str, str], home: str, policy: Policy | None = None) -> dict[str, str]:
    variables, account = preferences(environ), account_of(policy) if policy else None
    if account:
        name = account.partition(":")[0]
        variables = {key: variables[key] for key in variables if key not in _NAMES}
        variables |= {} if name.isdigit() else dict.fromkeys(_NAMES, name)
    # As root, tar restores file owners, which needs a capability that only an image's root has.
    if (name in ("root", "0") and not (policy and policy.image)) if account else os.getuid() == 0:
        variables["TAR_OPTIONS"] = "--no-same-owner"
    return variables | {"HOME": home}


def terminal_variables(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: environ[name] for name in _DATA["terminal"] if name in environ}


def requested_variables(policy: Env, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that the user asked for, with `env.keep` globs and `env.set`."""
    if not policy.keep:
        return dict(policy.set)
    wanted = re.compile("|".join(map(translate, policy.keep)))
    return {name: value for name, value in environ.items() if wanted.match(name)} | policy.set

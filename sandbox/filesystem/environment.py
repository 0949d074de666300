"""The sandbox's environment variables. The host's are allowlisted, since any other may hold a secret."""

import os
import re
from collections.abc import Mapping
from fnmatch import translate

from sandbox.filesystem.toolchains import HOME_VARIABLES, MANAGER_VARIABLES
from sandbox.policy.models import Env

# The user's terminal, locale and preferences, which are valid in a container too.
_USER_VARIABLES = frozenset(
    {
        *("LANG", "LANGUAGE", "TZ", "USER", "LOGNAME", "CI", "SOURCE_DATE_EPOCH", "DEBIAN_FRONTEND"),
        *("LC_ALL", "LC_COLLATE", "LC_CTYPE", "LC_MESSAGES", "LC_MONETARY", "LC_NUMERIC", "LC_TIME"),
        *("TERM", "COLORTERM", "TERM_PROGRAM", "COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR", "CLICOLOR"),
        *("CLICOLOR_FORCE", "LS_COLORS", "LESS", "NODE_ENV", "RUST_BACKTRACE", "RUST_LOG"),
        *("PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE", "PYTHONHASHSEED", "PYTHONUTF8", "PYTHONWARNINGS"),
        *("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_AUTHOR_DATE"),
        *("GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL", "GIT_COMMITTER_DATE"),
    }
)
# These describe the host's programs, so a container does not get them.
_TOOL_VARIABLES = frozenset(
    {
        *("PATH", "SHELL", "EDITOR", "VISUAL", "PAGER", "PYTHONPATH", "PKG_CONFIG_PATH", "LD_LIBRARY_PATH"),
        *("CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "RUSTFLAGS", "RUSTUP_TOOLCHAIN"),
        *("PYENV_VERSION", "RBENV_VERSION", "DEVELOPER_DIR", "SDKROOT", *HOME_VARIABLES, *MANAGER_VARIABLES),
    }
)


def tool_variables(environ: Mapping[str, str]) -> dict[str, str]:
    return {"PATH": os.defpath} | {name: value for name, value in environ.items() if name in _TOOL_VARIABLES}


def default_variables(environ: Mapping[str, str], home: str) -> dict[str, str]:
    variables = {name: value for name, value in environ.items() if name in _USER_VARIABLES}
    # As root, tar restores file owners, which needs a capability that the sandbox lacks.
    if os.getuid() == 0:
        variables["TAR_OPTIONS"] = "--no-same-owner"
    return variables | {"HOME": home}


def requested_variables(policy: Env, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that the user asked for, with `env.keep` globs and `env.set`."""
    if not policy.keep:
        return dict(policy.set)
    wanted = re.compile("|".join(map(translate, policy.keep)))
    return {name: value for name, value in environ.items() if wanted.match(name)} | policy.set

"""What --user means among the host's accounts."""

import grp
import pwd

from sandbox.util.errors import PolicyError


def on_host(user: str) -> tuple[int, int]:
    """A number need not be an account's. Its group is then that number too."""
    name, _, group = user.partition(":")
    try:
        gid = int(group) if group.isdigit() else grp.getgrnam(group).gr_gid if group else None
        try:
            account = pwd.getpwuid(int(name)) if name.isdigit() else pwd.getpwnam(name)
        except KeyError:
            if not name.isdigit():
                raise
            return int(name), int(name) if gid is None else gid
    except KeyError:
        raise PolicyError(f"this host has no user {user}; give a number, or an --image that has it") from None
    return account.pw_uid, account.pw_gid if gid is None else gid

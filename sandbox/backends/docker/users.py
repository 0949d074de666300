"""A container's users: who a command runs as, and what an account needs in a writable root."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

from sandbox.backends.base import ExecSpec
from sandbox.backends.docker.exec import Container
from sandbox.backends.guest_files import GUEST_FOLDER
from sandbox.backends.oci.accounts import Accounts
from sandbox.util.pathnames import ancestors

CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
ROOT = "0:0"
# The second place is where update-ca-certificates finds it.
_ROOTS_SCRIPT = f"""[ -d "$1" ] || {{ mkdir -p "$1" && chown "$2" "$1"; }}; shift 2; chmod o+x "$@"
for file in {CA_BUNDLE} /usr/local/share/ca-certificates/sandbox.crt; do
    [ ! -f {GUEST_FOLDER}/ca.pem ] || {{ mkdir -p "${{file%/*}}" && tee "$file" <{GUEST_FOLDER}/ca.pem || exit; }}
done >/dev/null"""
# In a kept root, a file follows the host's until a command changes it. `last` is the copy that was made last.
_HOME_SCRIPT = f"""home=$1 number=0; shift
for name; do
    file=$home/$name last=$home/.sandbox-settings/$name
    if [ ! -f "$last" ] || [ ! -e "$file" ] || [ "$(cat "$file")" = "$(cat "$last")" ]; then
        mkdir -p "${{file%/*}}" "${{last%/*}}" && tee "$file" "$last" <{GUEST_FOLDER}/home-$number >/dev/null || exit
    fi
    number=$((number + 1))
done"""


@dataclass(frozen=True)
class ImageUser:
    spelling: str  # For the engine, which adds an account's other groups only if it is given none.
    uid: int
    gid: int
    home: str | None

    @classmethod
    def find(cls, accounts: Accounts, user: str) -> Self:
        """Raises PolicyError if there is none."""
        uid, gid, home = accounts.resolve(user)
        is_listed = any(user in (name, str(number)) for name, number, *_ in accounts.users)
        return cls(user if is_listed else f"{uid}:{gid}", uid, gid, home if home.strip("/") else None)


def current_accounts(container: Container) -> Accounts:
    """A command may have added some. It may also lie, but can only pass one user of its own for another."""
    found = container.output("cd /etc && exec grep -s '' passwd group").split(b"\n")
    passwd, group = (
        b"\n".join(line.removeprefix(name) for line in found if line.startswith(name))
        for name in (b"passwd:", b"group:")
    )
    return Accounts.parse(passwd, group)


def refused(command: ExecSpec, reason: str) -> ExecSpec:
    argv = ("/bin/sh", "-c", 'printf "%s\\n" "$0" >&2; exit 126', f"sandbox: {reason}")
    return command._replace(argv=argv, cwd="/", user=None)


def set_up_root(
    container: Container, user: ImageUser, home: str, files: Mapping[str, bytes], workspace: str
) -> Iterator[str]:
    """Install the run's CA, and `files` in the home. The nth of those is `home-n` among ours. Yields warnings."""
    ways = ["/", *ancestors(workspace)]  # An image's /root is closed to its other users.
    if not replace(container, user=ROOT).succeeds(_ROOTS_SCRIPT, home, f"{user.uid}:{user.gid}", *ways):
        yield f"the run's CA certificate could not be put in {CA_BUNDLE}"
    if files and not container.succeeds(_HOME_SCRIPT, home, *files):
        yield f"the settings for package managers and other tools could not be put in {home}"

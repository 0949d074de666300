"""The system folders that every sandbox can read. /etc is allowlisted by entry, since it also holds secrets."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress

from sandbox.filesystem.mounts import Mount

_SYSTEM_FOLDERS = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/opt", "/nix/store", "/gnu/store"),
    *("/sys/devices/system/cpu", "/var/cache/fontconfig", "/var/lib/texmf"),
)
_ETC_NAMES = re.compile(
    r"alternatives|ld\.so\.(cache|conf)|ld-musl-.*|localtime|timezone|mtab|locale\.alias|mime\.types|magic"
    r"|gitattributes|protocols|services|inputrc|terminfo|vim|vimrc|(os|lsb|redhat|alpine|arch)-release|debian_version"
    r"|java(-.*)?|\.java|python3\.\d+|R|php|mono|texmf|ImageMagick-\d+|fonts|chromium\.d|crypto-policies"
)
# Only these parts of their folders: the rest holds private keys, or settings that may include a password.
_ETC_SUBPATHS = (
    *("ssl/certs", "ssl/openssl.cnf", "ssl/cert.pem", "ca-certificates/extracted"),
    *("maven/m2.conf", "maven/logging"),
    *("pki/ca-trust", "pki/java", "pki/tls/certs", "pki/tls/cert.pem", "pki/tls/openssl.cnf"),
)


def system_mounts() -> Iterator[Mount]:
    """A mount for each listed path that is a symlink or is world-readable on this host."""
    etc_paths = [
        f"/etc/{name}" for name in (*filter(_ETC_NAMES.fullmatch, os.listdir("/etc")), *_ETC_SUBPATHS)
    ]
    for path in (*_SYSTEM_FOLDERS, *etc_paths):
        with suppress(OSError):
            mode = os.lstat(path).st_mode
            if stat.S_ISLNK(mode):
                yield Mount(path, "link", "system", "as on the host", os.readlink(path), False)
            elif mode & stat.S_IROTH:
                yield Mount(path, "read", "system", "part of the system", None, stat.S_ISDIR(mode))

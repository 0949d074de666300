"""A Debian repository on loopback, with one package that needs root and a second user to install."""

import hashlib
import subprocess

from support.env import put
from support.origins import Origin

PACKAGE = "greeter"  # Also the name of its program, and of the user that it adds.
GREETING = "hello from the package\n"
OWNED_FILE = f"/var/lib/{PACKAGE}/state"  # That user's, with mode 600.

_CONTROL = f"""Package: {PACKAGE}
Version: 1.0
Architecture: all
Maintainer: Test <test@example.test>
Description: greets
"""
_POSTINST = f"""#!/bin/sh -e
useradd --system --user-group {PACKAGE}
chown {PACKAGE}:{PACKAGE} {OWNED_FILE}
"""


class AptMirror(Origin):
    """With `flags` or `network`, root can run the script `install` in a Debian image."""

    def __init__(self, env, tls=False):
        tree, folder = env.root / "apt/tree", env.root / "apt/mirror"
        put(tree / "DEBIAN/control", _CONTROL).parent.chmod(0o755)
        put(tree / "DEBIAN/postinst", _POSTINST, 0o755)
        put(tree / f"usr/bin/{PACKAGE}", f"#!/bin/sh\necho {GREETING}", 0o755)
        put(tree / OWNED_FILE[1:], "state\n", 0o600)
        subprocess.run(["find", tree, "-type", "d", "-exec", "chmod", "755", "{}", "+"], check=True)
        folder.mkdir()
        deb = folder / f"{PACKAGE}.deb"
        subprocess.run(
            ["dpkg-deb", "--root-owner-group", "-Zgzip", "--build", tree, deb],
            check=True,
            capture_output=True,
        )
        digest, size = _summary(deb)
        index = put(
            folder / "Packages", f"{_CONTROL}Filename: ./{deb.name}\nSize: {size}\nSHA256: {digest}\n"
        )
        digest, size = _summary(index)
        put(folder / "Release", f"Date: Sat, 01 Jan 2000 00:00:00 UTC\nSHA256:\n {digest} {size} Packages\n")
        super().__init__(env, "mirror.test", tls, folder)
        # It replaces the image's sources, so that apt asks for no other host.
        self.install = (
            f"rm -f /etc/apt/sources.list.d/* && echo 'deb [trusted=yes] {self.url}/ ./' > /etc/apt/sources.list"
            f" && apt-get update -q --error-on=any && apt-get install -qy {PACKAGE}"
        )


def _summary(path):
    content = path.read_bytes()
    return hashlib.sha256(content).hexdigest(), len(content)

"""Git servers on loopback: one over HTTPS that wants a token, and a real sshd with an agent that holds its key."""

import getpass
import os
import subprocess

from support import registries
from support.env import SECRET, put, wait_for
from support.origins import NAME, Origin, daemon, free_port, origin_flags


class _Forge:
    def __init__(self, env):
        self.env, self.folder = env, env.root / "forge"

    def create(self, name):
        subprocess.run(["git", "init", "-q", "--bare", "-b", "main", self.folder / name], check=True)
        return f"{self.base}/{name}"

    def log(self, name, branch="main"):
        """The subjects of the commits that have arrived."""
        argv = ["git", "-C", self.folder / name, "log", "--format=%s", branch]
        return subprocess.run(argv, capture_output=True, text=True).stdout.splitlines()


class HttpsForge(_Forge):
    """A path with `private` in it needs SECRET as its password. `flags` make the name resolve, and allow nothing."""

    def __init__(self, env, name=NAME, port=0, tls=True):
        super().__init__(env)
        self.origin = Origin(env, name, tls, port=port)
        self.origin.routes = registries._EveryPath(self._serve)
        self.base, self.flags = self.origin.url.removesuffix(":443"), self.origin.unlisted
        self.url = self.create("private.git")

    def store_login(self):
        """As git's `store` helper keeps it."""
        self.env.host("git config --global credential.helper store")
        put(self.env.home / ".git-credentials", self.base.replace("://", f"://dev:{SECRET}@") + "\n", 0o600)

    def _serve(self, request):
        request.path = request.path.replace("%20", " ")
        if not request.path.endswith("/objects/batch") or not registries.carries_secret(
            request.seen["headers"]
        ):
            return registries._git(request, self.folder)
        # As at a real forge, the objects lie below the repository's own path.
        reply, objects = request.reply, self.base + request.path.removesuffix("/batch")
        request.reply = lambda body, **more: reply(
            body.replace(f"{registries.GIT}/lfs".encode(), objects.encode()), **more
        )
        try:
            return registries._git(request, self.folder)
        finally:
            del request.reply


class SshForge(_Forge):
    """The host is in ~/.ssh/known_hosts, the key is ~/.ssh/forge, and `env.environ` names the agent."""

    def __init__(self, env, name=NAME, port=0, address="127.0.0.1"):
        super().__init__(env)
        self.port, self.user, self.key = port or free_port(), getpass.getuser(), env.home / ".ssh/forge"
        self.base = f"ssh://{self.user}@{name}:{self.port}{self.folder}"
        self.flags, self.url = origin_flags(env, self.port, name, allow=False), self.create("project.git")
        for key in (host_key := env.root / "host-key", self.key):
            subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", key], check=True)
        self.host_key = " ".join(host_key.with_suffix(".pub").read_text().split()[:2])
        put(
            env.home / ".ssh/known_hosts",
            f"{name if self.port == 22 else f'[{name}]:{self.port}'} {self.host_key}\n",
        )
        if os.getuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        settings = (
            f"AuthorizedKeysFile={self.key}.pub",
            "StrictModes=no",
            "PidFile=none",
            "LogLevel=QUIET",
            "UsePAM=yes",
        )
        listen = (f"ListenAddress={each}:{self.port}" for each in dict.fromkeys((address, "127.0.0.1")))
        options = [f"-o{setting}" for setting in (*settings, *listen)]
        daemon(env, ["/usr/sbin/sshd", "-Df", "/dev/null", "-h", host_key, *options], self.port)

        socket = env.root / "agent"
        agent = subprocess.Popen(
            ["ssh-agent", "-Da", socket], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        env.cleanup.callback(agent.wait)
        env.cleanup.callback(agent.terminate)
        env.environ["SSH_AUTH_SOCK"] = str(socket)
        wait_for(
            lambda: (
                not subprocess.run(
                    ["ssh-add", "-q", self.key], env=env.environ, capture_output=True
                ).returncode
            )
        )

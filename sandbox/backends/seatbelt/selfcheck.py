"""Tries the real isolation before any user's command, because Seatbelt is undocumented and changes with macOS."""

import hashlib
import json
import os
import select
import shlex
import socket
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

from sandbox.backends import selftest
from sandbox.backends.seatbelt import probes, process_tree
from sandbox.backends.seatbelt.instance import folder_variables
from sandbox.backends.seatbelt.profile import Marks, compile_profile
from sandbox.backends.spawn import module_command
from sandbox.filesystem.plan import build_mount_plan
from sandbox.policy.models import Filesystem
from sandbox.util import paths, seatbelt
from sandbox.util.errors import UnavailableError
from sandbox.util.text import say

_SOURCES = (Path(selftest.__file__), Path(seatbelt.__file__), *sorted(Path(__file__).parent.glob("*.*")))
_XCODE_SELECT, _GIT, _CURL = "/usr/bin/xcode-select", "/usr/bin/git", "/usr/bin/curl"
_TIMEOUT_SECONDS = 30


def require(program: str) -> None:
    """Raise UnavailableError unless every guard holds. A tool that does not work is only reported.

    A pass is cached until macOS, the profile or the checks change.
    """
    sources = [path.read_bytes() for path in _SOURCES]
    fingerprint = hashlib.sha256(repr((os.uname().version, program, sources)).encode()).hexdigest().encode()
    cache_file = paths.state() / "seatbelt-checked"
    if cache_file.exists() and cache_file.read_bytes() == fingerprint:
        return
    with closing(selftest.SelfTest()) as self_test, socket.create_server(("127.0.0.1", 0)) as server:
        check = _Check(program, self_test, server)
        if failed := [name for name, held in check.guards().items() if not held]:
            stderr = check.stderr.decode(errors="replace").strip()[-300:]
            raise UnavailableError(f"a self-test of its guards failed: {', '.join(failed)}\n{stderr}".strip())
        for problem in check.broken_tools():
            say(f"in a sandbox on this Mac, {problem}")
    paths.replace_file(cache_file, fingerprint)


class _Check:
    """Runs things under a default profile for the self-test's workspace, with `server` in the proxy's place."""

    def __init__(self, program: str, self_test: selftest.SelfTest, server: socket.socket) -> None:
        self._self_test, self._server, self._private = self_test, server, self_test.root / "private"
        for folder in (self._private / "etc", self._private / "tmp", self._private / "home"):
            folder.mkdir(parents=True)
        (self_test.workspace / probes.SECRET_FOLDER).mkdir()
        (self_test.workspace / probes.SECRET_FOLDER / ".env").write_text("TOKEN=canary")
        mount_plan = build_mount_plan(Filesystem(), self_test.workspace, {})
        private, home = str(self._private), f"{self._private}/home"
        self._profile = compile_profile(mount_plan, private, home, server.getsockname()[1], ())
        self._marks = Marks.of(os.urandom(8).hex(), "self-check")
        self._confined = self._profile.command(program, self._marks)
        self._env = {"PATH": os.defpath, "HOME": home, **folder_variables(private)}
        self._probed: dict[str, tuple[bool, bool]] = {}
        self.stderr = b""

    def guards(self) -> dict[str, bool]:
        """Whether each holds. One that is refused outside the profile too has shown nothing, and fails."""
        findings = self._run_self_test()
        if not all(findings.values()):
            return findings
        self._probed = self._probe()
        if not self._probed:
            return {"its probes run": False}
        for name in probes.GUARDS:
            outside, inside = self._probed[name]
            findings[name if outside else f"{name} (which could not be tried)"] = outside and not inside
        return findings | self._ask_the_kernel()

    def broken_tools(self) -> Iterator[str]:
        """Only what works outside the profile counts."""
        outside, inside = self._probed[probes.SEMAPHORES]
        if outside and not inside:
            yield f"{probes.SEMAPHORES}\nto use them: --backend docker"
        # Without developer tools, git would open a dialog that offers to install them.
        if (xcode := self._run([_XCODE_SELECT, "-p"])) and self._fails_only_inside([_GIT, "--version"]):
            bundle = shlex.quote(os.fsdecode(xcode).strip().removesuffix("/Contents/Developer"))
            yield f"Apple's git, make and compilers do not start\nif they cannot read Xcode: --read {bundle}"
        if self._tls_fails():
            yield "curl does not accept the sandbox's CA, so HTTPS may fail\nto use it: --backend docker"

    def _run_self_test(self) -> dict[str, bool]:
        findings = self._self_test.findings(self._run([*self._confined, *self._self_test.command]) or b"")
        with closing(selftest.SelfTest()) as control:
            output = self._run(control.command, cwd=control.workspace) or b""
            held = [name for name, holds in control.findings(output).items() if holds]
        return findings | {"each guard is missed outside the profile": held == [selftest.WRITABLE]}

    def _probe(self) -> dict[str, tuple[bool, bool]]:
        request = json.dumps([self._profile.text, self._profile.arguments(self._marks)]).encode()
        output = self._run(module_command(f"{__package__}.probes"), request)
        return dict(json.loads(output or b"{}"))

    def _ask_the_kernel(self) -> dict[str, bool]:
        """About one of Apple's programs, whose variables the launcher cannot see."""
        argv, pipe = [*self._confined, "/bin/cat"], subprocess.PIPE
        with subprocess.Popen(argv, 0, stdin=pipe, stdout=pipe, cwd="/", env=self._env) as cat:
            assert cat.stdin and cat.stdout
            with suppress(BrokenPipeError):
                cat.stdin.write(b"\n")
            select.select([cat.stdout], [], [], _TIMEOUT_SECONDS)  # Once it answers, it is confined.
            found = [process_tree.has_mark(cat.pid, mark) for mark in self._marks]
            strangers = [(os.getpid(), self._marks.run), (cat.pid, Marks.of("another", "").run)]
            mistaken = [process_tree.has_mark(pid, mark) for pid, mark in strangers]
            users, trustd = (
                seatbelt.may_look_up(cat.pid, f"com.apple.{name}")
                for name in ("system.opendirectoryd.libinfo", "trustd.agent")
            )
            cat.kill()
        return {
            "its processes can be found, to end them": all(found),
            "no other process is taken for one of them": not any(mistaken),
            "trustd, which fetches URLs, is out of reach": (users, trustd) == (True, False),
        }

    def _tls_fails(self) -> bool:
        import ssl

        from sandbox.egress import ca

        signer, bundle, key = ca.create("self-check"), self._private / "etc/ca.pem", self._private / "key.pem"
        bundle.write_text(signer.certificate)
        key.write_text("".join(ca.issue(signer, "127.0.0.1")))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(key)

        def serve() -> None:
            while not done.is_set():
                with suppress(OSError):
                    client = self._server.accept()[0]
                    client.settimeout(_TIMEOUT_SECONDS)
                    with context.wrap_socket(client, server_side=True) as connection:
                        connection.recv(4096)
                        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

        self._server.settimeout(0.05)
        done, url = threading.Event(), f"https://127.0.0.1:{self._server.getsockname()[1]}"
        threading.Thread(target=serve, daemon=True).start()
        try:
            return self._fails_only_inside([_CURL, "-q", "-sm", "10", url], {"CURL_CA_BUNDLE": str(bundle)})
        finally:
            done.set()

    def _fails_only_inside(self, argv: Sequence[str], env: Mapping[str, str] | None = None) -> bool:
        return self._run([*self._confined, *argv], env=env) is None and self._run(argv, env=env) is not None

    def _run(
        self,
        argv: Sequence[str],
        stdin: bytes = b"",
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> bytes | None:
        """The output, or None if it failed."""
        try:
            result = subprocess.run(
                argv,
                cwd=cwd or self._self_test.workspace,
                env={**self._env, **(env or {})},
                input=stdin,
                capture_output=True,
                timeout=_TIMEOUT_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired):
            return None
        self.stderr += result.stderr
        return None if result.returncode else result.stdout

"""Which server the model is on, which key it gets, and the guarded connection to it."""

import os
import queue
import re
import socket
import ssl
import threading
from collections.abc import Generator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from sandbox.egress.build_settings import upstream_proxies
from sandbox.filesystem.environment import requested_variables
from sandbox.policy.agent_tables import ANTHROPIC, OPENAI, AgentSettings
from sandbox.policy.config_files import ConfigFile
from sandbox.policy.files import read_small
from sandbox.policy.models import Policy
from sandbox.policy.system_policy import SystemPolicy
from sandbox.policy.taint import Taint
from sandbox.util.errors import AuditLogError, SandboxError

from ..core.interrupt import Interrupt, Interrupted
from .errors import ServerError
from .protocol import ModelError

if TYPE_CHECKING:
    import httpx2

    from ..core.recorded_http import LogCall

_MAX_CA_BYTES = 8 << 20


class NoAnswer(ModelError):
    """The connection failed, or ended too early."""


def without_credentials(url: str) -> str:
    return re.sub(r"(?<=//)[^/]*@|/?[?#].*", "", url)


def server_url(settings: AgentSettings, environ: Mapping[str, str]) -> str:
    """A resumed run has saved the URL without its password, which the variable may still have."""
    variable = environ.get(settings.provider.url_variable, "").strip().rstrip("/")
    if variable and settings.base_url in (None, without_credentials(variable)):
        return variable
    return settings.base_url or settings.provider.url


def check_key_stays_out(earlier: AgentSettings, policy: Policy, environ: Mapping[str, str]) -> None:
    """After a change of provider, `env.keep` may match a key that was withheld only while the agent used it."""
    passed = requested_variables(policy.env, environ).values()
    changed = earlier.provider != policy.agent.provider
    for name in (
        name for name in earlier.key_variables if changed and name not in policy.agent.key_variables
    ):
        if (key := environ.get(name, "").strip()) and any(key in value for value in passed):
            raise SandboxError(
                f"under another API, the key in {name} would enter the sandbox; unset it first"
            )


def _host(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        raise SandboxError(f"the model's server has a bad URL: {without_credentials(url)}") from None


def _check_key(url: str, variable: str, key: str) -> None:
    if not (key.isascii() and key.isprintable()):
        raise SandboxError(f"{variable} holds a line break or another character that no key has")
    is_anthropics = key.startswith("sk-ant-") or variable in ANTHROPIC.key_variables
    if key and _host(url) == _host((OPENAI if is_anthropics else ANTHROPIC).url):
        raise SandboxError(
            f"{variable} holds another provider's key, so it is not sent to {_host(url)}\n"
            "check --api and --base-url, and `api_key_env` under [agent]"
        )


def _uses_proxy(url: str, environ: Mapping[str, str]) -> bool:
    """Whether requests go through the host's proxy. Raises PolicyError if the system policy forbids that one."""
    from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

    parts, exempt = urlsplit(url), environ.get("no_proxy") or environ.get("NO_PROXY") or ""
    proxy = upstream_proxies(environ).get(parts.scheme.lower())
    if not proxy or proxy_bypass_environment(parts.netloc, {"no": exempt}):
        return False
    SystemPolicy.load().check_proxies({parts.scheme: proxy})
    return True


def _tls_context(url: str, environ: Mapping[str, str]) -> ssl.SSLContext | bool:
    """With a CA of its own in SSL_CERT_FILE or SSL_CERT_DIR, a sandbox could later pose as the model's server."""
    file, folders = (
        environ.get("SSL_CERT_FILE"),
        list(filter(None, environ.get("SSL_CERT_DIR", "").split(":"))),
    )
    if not url.lower().startswith("https:") or not (file or folders):
        return True
    taint, context = Taint(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for path in (
        [Path(file)] if file else (path for name in folders for path in Path(name).glob("????????.[0-9]"))
    ):
        tainted = taint.is_hostile(os.path.abspath(path))
        pem = ConfigFile.read(path, _MAX_CA_BYTES).accepted() if tainted else read_small(path, _MAX_CA_BYTES)
        try:
            context.load_verify_locations(cadata=pem.decode("ascii", "ignore"))
        except (ssl.SSLError, ValueError):
            raise SandboxError(f"{path} holds no certificate in PEM form; correct SSL_CERT_FILE") from None
    return context


class ModelConnection:
    """The constructor raises SandboxError if the server is forbidden or the key unfit. It connects to nothing."""

    def __init__(self, settings: AgentSettings, environ: Mapping[str, str], log_call: "LogCall") -> None:
        self._provider, self._log_call = settings.provider, log_call
        self.url = url = server_url(settings, environ)
        self.shown_url = without_credentials(url)
        self.is_providers_own = _host(url) == _host(self._provider.url)
        keys = ((name, environ.get(name, "").strip()) for name in settings.key_variables)
        self.key_variable, self._key = next((pair for pair in keys if pair[1]), (settings.api_key_env, ""))
        if not (system_policy := SystemPolicy.load()).value("agent", "base_url"):
            system_policy.check_server("the model's server", url)
        if self.is_providers_own and not self._key:
            example = "http://localhost:1234" + urlsplit(self._provider.url).path
            raise SandboxError(
                f"{self.key_variable} is not set\n"
                f"set it, or name a local server, as in: --base-url {example} --model NAME"
            )
        # Such a URL was most likely configured for another API, and its server should not get this one's key.
        if self._provider is ANTHROPIC and self.shown_url.endswith("/v1"):
            raise SandboxError(
                f"with --api anthropic, the server's URL has no /v1 at its end, unlike {self.shown_url}\n"
                f"if you mean that server: --base-url {self.shown_url.removesuffix('/v1')}"
            )
        _check_key(url, self.key_variable, self._key)
        self._proxied, self._tls = _uses_proxy(url, environ), _tls_context(url, environ)

    @cached_property
    def _sdk(self) -> Any:
        """Only the one in use is imported, and only at the first call. Both have the same interface."""
        if self._provider is ANTHROPIC:
            import anthropic

            return anthropic
        import openai

        return openai

    @cached_property
    def _client(self) -> Any:
        from ..core.recorded_http import RecordedTransport

        sdk = self._sdk
        sender = sdk.DefaultHttpxClient(verify=self._tls, trust_env=self._proxied)
        transport = RecordedTransport(sender, self._log_call, [self.key_variable] if self._key else [])
        http = sdk.DefaultHttpxClient(
            transport=transport, trust_env=False, event_hooks={"response": [self._check_redirect]}
        )
        # Given no key, an SDK would look for credentials of its own, in variables and in files.
        key = self._key or "none"
        timeout = sdk.Timeout(600, connect=10)  # A local model may be silent for minutes.
        shared = {"api_key": key, "base_url": self.url, "max_retries": 0, "timeout": timeout}
        if self._provider is OPENAI:
            return sdk.OpenAI(**shared, http_client=http)
        # The SDK sends a bearer token, and some compatible servers read only the older header.
        headers = {} if self.is_providers_own else {"X-Api-Key": key}
        return sdk.Anthropic(**shared, http_client=http, default_headers=headers, open_telemetry=False)

    def _check_redirect(self, response: "httpx2.Response") -> None:
        """A redirect would send the conversation to a server that neither the user nor the system policy chose."""
        if response.has_redirect_location:
            old, new = response.url, response.url.join(response.headers["location"])
            if (old.scheme, old.netloc) != (new.scheme, new.netloc):
                raise ModelError(
                    f"{self.shown_url} redirects to another server, {new.scheme}://{new.netloc.decode()}\n"
                    "if you mean that one, name it with --base-url"
                )

    def close(self) -> None:
        if "_client" in vars(self):
            self._client.close()

    def redact(self, text: str) -> str:
        return text.replace(self._key, "[secret]") if len(self._key) > 8 else text

    def stream(self, path: str, body: Mapping[str, Any], interrupt: Interrupt) -> Generator[Any]:
        """Yield the server's events. A thread reads them, so that an interrupt never waits for the server."""
        inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        connection: list[socket.socket] = []
        abandoned, client = threading.Event(), self._client

        def read() -> None:
            try:
                # Plain dicts both ways: the SDK's typed transform of the input gets slower as the
                # conversation grows.
                stream_class = self._sdk.Stream[object]
                with client.post(
                    path, body=body, cast_to=object, stream=True, stream_cls=stream_class
                ) as stream:
                    if network := stream.response.extensions.get("network_stream"):
                        connection.append(network.get_extra_info("socket"))
                    event = None
                    for event in stream:
                        if abandoned.is_set():
                            break
                        inbox.put(event)
                    connection.clear()
                    if event is None and "event-stream" not in stream.response.headers.get(
                        "content-type", ""
                    ):
                        raise ServerError("unexpected endpoint: its answer is not a stream of events", 200)
                inbox.put(None)
            except Exception as error:
                inbox.put(self._translate(error))

        threading.Thread(target=read, name="model", daemon=True).start()
        try:
            with interrupt.on_interrupt(lambda: inbox.put(Interrupted())):
                while (event := inbox.get()) is not None:
                    if isinstance(event, Exception):
                        raise event
                    yield event
        finally:
            abandoned.set()
            with suppress(OSError, IndexError, AttributeError):
                if interrupt.is_set():  # This tells a local server to stop generating.
                    connection[0].shutdown(socket.SHUT_RDWR)

    def _translate(self, error: Exception) -> Exception:
        """The SDK's error as one of ours."""
        if isinstance(error, self._sdk.APIConnectionError):
            if isinstance(cause := error.__cause__ or error, ModelError | AuditLogError):
                return cause
            return NoAnswer(f"no answer from {self.shown_url}: {cause}\nis a server running there?")
        if isinstance(error, self._sdk.APIStatusError) and error.status_code != 200:
            return ServerError(error.body, error.status_code, error.response.headers)
        return ServerError(error.body) if isinstance(error, self._sdk.APIError) else error

"""The proxy's entry point: reads its settings, confines itself, and then handles the launcher's messages."""

import asyncio
import encodings.idna  # noqa: F401  Every lookup and TLS name needs it.
import gc
import os
import resource
import socket
import stat
from contextlib import suppress
from typing import NoReturn

from sandbox.egress.channel import Channel, Message, receive_descriptors
from sandbox.egress.settings import CertificateAuthority, ProxySettings, Secret
from sandbox.util.errors import UnavailableError

from . import confinement, tls
from .addons import Addon
from .capture import FlowRecorder
from .enforcer import Enforcer
from .event_loop import new_event_loop
from .server import ProxyServer

_DRAIN_SECONDS = 0.05


def serve_on_host(control: int, with_addons: bool) -> NoReturn:
    connection = socket.socket(fileno=control)
    _serve(Channel(control, control), receive_descriptors(connection), with_addons)


def serve_in_container(with_addons: bool) -> NoReturn:
    _serve(Channel(0, 1), None, with_addons)


def _serve(channel: Channel, descriptors: list[int] | None, with_addons: bool) -> NoReturn:
    """Exits when the control channel closes, so that no connection outlives the launcher."""
    gc.freeze()
    gc.enable()
    try:
        _raise_descriptor_limit()
        supervisor = None
        if with_addons:
            from .addon_worker import start_supervisor

            if descriptors is None:
                confinement.hide_from_addons()
            namespace = next(
                (fd for fd in descriptors or () if not stat.S_ISSOCK(os.fstat(fd).st_mode)), None
            )
            supervisor = start_supervisor(namespace, in_container=descriptors is None)
        new_event_loop().run_until_complete(_control_loop(channel, descriptors, supervisor))
    except Exception as error:
        with suppress(OSError):
            channel.send("failed", error=str(error) or repr(error))
    os._exit(0)


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 20000)), hard))


def _confine(settings: ProxySettings, in_container: bool) -> None:
    try:
        confinement.prepare(for_addon=False)
        if not in_container:
            tls.key_file = confinement.leave_file_system(
                dict(settings.sockets).get("namespace"), for_addon=False
            )
        confinement.filter_system_calls(for_addon=False)
    except (OSError, UnavailableError) as error:
        # A base image may lack libseccomp. The engine's own filter holds in any case.
        if not (in_container and isinstance(error, UnavailableError)):
            raise RuntimeError(f"it cannot be confined ({error})") from None


async def _control_loop(
    channel: Channel, descriptors: list[int] | None, supervisor: socket.socket | None
) -> None:
    loop = asyncio.get_running_loop()
    inbox: asyncio.Queue[Message | None] = asyncio.Queue()
    enforcer: Enforcer | None = None

    def read() -> None:
        try:
            for message in channel.receive(0):
                # Not queued: `wait_until_checked` may be waiting for a request that waits for this.
                if enforcer and message["op"] == "result":
                    enforcer.launcher.on_result(message["id"], message["result"])
                else:
                    inbox.put_nowait(message)
        except EOFError:
            loop.remove_reader(channel.read_fd)
            inbox.put_nowait(None)

    loop.add_reader(channel.read_fd, read)
    if not (first := await inbox.get()):
        return
    settings = ProxySettings.from_json(first["settings"])
    roles = [role for role, _ in settings.sockets]
    settings = settings._replace(sockets=list(zip(roles, descriptors or (), strict=True)))
    enforcer = Enforcer(settings, channel, first["call"])
    enforcer.capture = FlowRecorder(settings, enforcer.launcher) if settings.capture else None
    server = ProxyServer(enforcer)
    confinement.limit_resources()
    _confine(settings, in_container=descriptors is None)
    for number, source in enumerate(settings.addons):
        assert supervisor
        enforcer.addons.append(addon := Addon(number, source, supervisor, enforcer.launcher))
        await addon.load()
    for host, port, answer in first["answers"]:
        enforcer.on_answer(host, port, answer)
    channel.send("ready")
    server.start()
    while message := await inbox.get():
        if message["op"] == "answer":
            enforcer.on_answer(message["host"], message["port"], message["answer"])
            continue
        if message["op"] == "stop":
            enforcer.decline_all()
        await server.wait_until_checked()
        extra = await _handle(enforcer, server, message)
        channel.send("reply", serial=message["serial"], blocked=enforcer.access_log.take_blocked(), **extra)
    enforcer.access_log.close()


async def _handle(enforcer: Enforcer, server: ProxyServer, message: Message) -> Message:
    match message["op"]:
        case "attribute":
            enforcer.call = message["call"]
        case "redact":
            enforcer.access_log.redacted_beginnings = message["beginnings"]
        case "open_host_endpoint":
            enforcer.settings = enforcer.settings._replace(ca=CertificateAuthority(*message["ca"]))
            enforcer.open_host_endpoint(
                message["credential"], message["allow"], message["call"], message["process"]
            )
            return {"port": server.open_host_endpoint(message.get("port"))}
        case "close_host_endpoint":
            enforcer.close_host_endpoint(message["credential"])
        case "listen":
            return {"error": server.listen(message["allow"], message["published"])}
        case "update":
            changed = message["settings"] | {"secrets": [Secret(*fields) for fields in message["secrets"]]}
            await enforcer.update(enforcer.settings._replace(**changed))
            server.settle()
            await server.wait_until_checked()  # So that what was cut is closed before the reply.
        case "stop":
            await server.drain(_DRAIN_SECONDS)
            enforcer.access_log.close()
            if enforcer.capture:
                enforcer.capture.close()
            await asyncio.gather(*(addon.stop() for addon in enforcer.addons))
    return {}

"""The proxy's entry point: reads its settings from the control channel, then handles the launcher's messages."""

import asyncio
import os
import resource
import threading
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from sandbox.egress.channel import Channel, Message
from sandbox.egress.settings import CertificateAuthority, ProxySettings

from .enforcer import Enforcer
from .server import ProxyServer

_DRAIN_SECONDS = 0.05


def serve(read_fd: int, write_fd: int) -> NoReturn:
    """Exits when the control channel closes, so that no connection outlives the launcher."""
    channel = Channel(read_fd, write_fd)
    try:
        _raise_descriptor_limit()
        threading.stack_size(512 << 10)
        asyncio.new_event_loop().run_until_complete(_control_loop(channel))
    except Exception as error:
        with suppress(OSError):
            channel.send("failed", error=str(error) or repr(error))
    os._exit(0)


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 20000)), hard))


async def _control_loop(channel: Channel) -> None:
    loop = asyncio.get_running_loop()
    inbox: asyncio.Queue[Message | None] = asyncio.Queue()
    enforcer: Enforcer | None = None

    def read() -> None:
        try:
            for message in channel.receive(0):
                # Not queued: `wait_until_checked` may be waiting for a request that waits for this.
                if enforcer and message["op"] == "logged":
                    enforcer.access_log.on_logged(message["error"])
                else:
                    inbox.put_nowait(message)
        except EOFError:
            loop.remove_reader(channel.read_fd)
            inbox.put_nowait(None)

    loop.add_reader(channel.read_fd, read)
    if not (first := await inbox.get()):
        return
    enforcer = Enforcer(ProxySettings.from_json(first["settings"]), channel, first["call"])
    server = ProxyServer(enforcer)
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
        case "open_host_endpoint":
            enforcer.settings = replace(enforcer.settings, ca=CertificateAuthority(*message["ca"]))
            enforcer.open_host_endpoint(message["credential"], message["allow"], message["call"])
            return {"port": server.host_endpoint_port}
        case "close_host_endpoint":
            enforcer.close_host_endpoint(message["credential"])
        case "stop":
            await server.drain(_DRAIN_SECONDS)
            enforcer.access_log.close()
    return {}

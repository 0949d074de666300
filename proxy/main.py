"""The proxy's process: it takes its settings from the launcher, and obeys it until told to stop."""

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


def serve(reading: int, writing: int) -> NoReturn:
    """The process ends when the channel does, and every connection with it."""
    channel = Channel(reading, writing)
    try:
        _raise_descriptor_limit()
        threading.stack_size(512 << 10)
        asyncio.new_event_loop().run_until_complete(_obey(channel))
    except Exception as error:
        with suppress(OSError):
            channel.send("failed", error=str(error) or repr(error))
    os._exit(0)


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 20000)), hard))


async def _obey(channel: Channel) -> None:
    loop = asyncio.get_running_loop()
    inbox: asyncio.Queue[Message | None] = asyncio.Queue()
    enforcer: Enforcer | None = None

    def read() -> None:
        try:
            for message in channel.receive(0):
                if enforcer and message["op"] == "recorded":  # What is being settled may wait for this.
                    enforcer.access_log.confirmed(message["error"])
                else:
                    inbox.put_nowait(message)
        except EOFError:
            loop.remove_reader(channel.reading)
            inbox.put_nowait(None)

    loop.add_reader(channel.reading, read)
    if not (first := await inbox.get()):
        return
    enforcer = Enforcer(ProxySettings.from_json(first["settings"]), channel, first["call"])
    front = ProxyServer(enforcer)
    while message := await inbox.get():
        if message["op"] == "answer":
            enforcer.answered(message["host"], message["port"], message["answer"])
            continue
        if message["op"] == "stop":
            enforcer.decline_all()
        await front.settle()
        extra = await _act(enforcer, front, message)
        channel.send("reply", serial=message["serial"], blocked=enforcer.access_log.news(), **extra)
    enforcer.access_log.close()


async def _act(enforcer: Enforcer, front: ProxyServer, message: Message) -> Message:
    match message["op"]:
        case "attribute":
            enforcer.call = message["call"]
        case "open_door":
            enforcer.settings = replace(
                enforcer.settings, authority=CertificateAuthority(*message["authority"])
            )
            enforcer.open_door(message["credential"], message["allow"], message["call"])
            return {"port": front.door_port}
        case "close_door":
            enforcer.close_door(message["credential"])
        case "stop":
            await front.drain(_DRAIN_SECONDS)
            enforcer.access_log.close()
    return {}

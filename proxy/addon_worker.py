"""The processes that run addons: a supervisor, and a fork of it for each addon.

The supervisor is forked before the proxy has read its settings, so no secret and no key is ever in their memory.
"""

import asyncio
import difflib
import errno
import inspect
import io
import logging
import os
import signal
import socket
import sys
import traceback
import types
from contextlib import suppress
from functools import partial
from typing import Any

from mitmproxy import addonmanager, exceptions, flow, hooks, master, options
from mitmproxy.http import HTTPFlow, Request, Response
from mitmproxy.proxy import layers  # noqa: F401  This adds the network hooks to `hooks.all_hooks`.

from sandbox.util import fork

from . import confinement
from .addon_protocol import HTTP_HOOKS, encode, read_message
from .capture import new_flow
from .sockets import AsyncSocket

_LIFE_CYCLE_HOOKS = {"load", "configure", "running", "done"}
_MAX_OUTPUT_LENGTH = 4000
_CONFINED = " (an addon cannot write files, start programs or use the network)"


def start_supervisor(namespace: int | None, in_container: bool) -> socket.socket:
    """Returns the socket on which it takes an addon's number, with the connection for that addon's next process."""
    ours, theirs = socket.socketpair()
    with theirs:
        keep = [theirs.fileno(), *filter(None, [namespace])]
        fork.detached(partial(_supervise, theirs, namespace, in_container), keep)
    return ours


def _supervise(requests: socket.socket, namespace: int | None, in_container: bool) -> None:
    workers: dict[bytes, int] = {}
    failure = None
    try:
        confinement.prepare(for_addon=True)
        if not in_container:
            confinement.leave_file_system(namespace, for_addon=True)
    except Exception as error:
        failure = error
    try:
        while descriptors := (packet := socket.recv_fds(requests, 2, 1))[1]:
            if old := workers.pop(packet[0], None):
                os.kill(old, signal.SIGKILL)
                os.waitpid(old, 0)
            with socket.socket(fileno=descriptors[0]) as connection:
                if not (pid := os.fork()):
                    try:
                        requests.close()
                        asyncio.run(_serve(connection, failure))
                    finally:
                        os._exit(0)
                workers[packet[0]] = pid
    finally:
        for pid in workers.values():
            os.kill(pid, signal.SIGKILL)


async def _serve(connection: socket.socket, failure: Exception | None) -> None:
    sock, worker = AsyncSocket(connection), AddonWorker()
    sys.stdout = sys.stderr = output = io.StringIO()
    logging.basicConfig(stream=output, level=logging.INFO, format="%(message)s", force=True)
    try:
        confinement.limit_resources()
        confinement.filter_system_calls(for_addon=True)
    except Exception as error:
        failure = failure or error
    while True:
        message = await read_message(sock)
        try:
            if failure:
                raise PermissionError(f"it cannot be confined: {failure}")
            reply = encode(await worker.handle(message) | {"output": _take(output)})
        except (Exception, SystemExit) as error:
            reply = encode(worker.describe(error) | {"output": _take(output)})
        await sock.write(reply)


def _take(output: io.StringIO) -> str:
    text = output.getvalue()
    output.seek(0)
    output.truncate()
    return _valid(text.rstrip())


def _valid(text: str) -> str:
    return text[:_MAX_OUTPUT_LENGTH].encode(errors="replace").decode()


class AddonWorker:
    """Calls one addon through mitmproxy's own addon manager, but lets no exception pass as success."""

    def __init__(self) -> None:
        self._master = master.Master(options.Options())
        self._module = types.ModuleType("addon")
        self._flows: dict[int, HTTPFlow] = {}

    async def handle(self, message: dict[str, Any]) -> dict[str, Any]:
        match hook := message["hook"]:
            case "load":
                return await self._load(message["path"], message["source"])
            case "done":
                await self._invoke(hook)
            case "forget":
                if (ended := self._flows.pop(message["id"], None)) and message["error"]:
                    ended.error, ended.live = ended.error or flow.Error(message["error"]), False
                    await self._invoke("error", ended)
            case _:
                return await self._on_flow(hook, message)
        return {}

    def describe(self, error: BaseException) -> dict[str, Any]:
        path = self._module.__dict__.get("__file__")
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path
        ]
        return {
            "failure": type(error).__name__ + "".join(f" at line {line}" for line in lines[-1:]),
            "detail": _valid(str(error)) + _CONFINED * (getattr(error, "errno", None) == errno.ENOSYS),
            "traceback": _valid("".join(traceback.format_exception(error))),
        }

    async def _load(self, path: str, source: bytes) -> dict[str, Any]:
        module = self._module = types.ModuleType(
            f"__mitmproxy_script__.{os.path.basename(path).removesuffix('.py')}"
        )
        module.__dict__.update(__file__=path, name=path)
        sys.modules[module.__name__] = module
        exec(compile(source, path, "exec"), module.__dict__)
        self._master.addons.add(module)
        await self._invoke("configure", set(self._master.options.keys()))
        await self._invoke("running")
        parts = list(addonmanager.traverse([module]))
        found = {name for name in hooks.all_hooks for part in parts if callable(getattr(part, name, None))}
        own = (name for part in parts for name in dir(part) if inspect.isroutine(getattr(part, name, None)))
        misspelt = {name for name in own if difflib.get_close_matches(name, HTTP_HOOKS, cutoff=0.87)}
        return {"hooks": sorted(found), "unused": sorted((found | misspelt) - HTTP_HOOKS - _LIFE_CYCLE_HOOKS)}

    async def _on_flow(self, hook: str, message: dict[str, Any]) -> dict[str, Any]:
        """The addon sees one flow object from its first hook to its last."""
        request = Request.from_state(message["request"]) if "request" in message else None
        if hook == "requestheaders" and request:
            self._flows[message["id"]] = new_flow(request)
        if not (current := self._flows.get(message["id"])):
            raise LookupError("its process was started again during this request")
        if request:
            request.stream = current.request.stream
            current.request = request
        if "response" in message:
            current.response = Response.from_state(message["response"])
        current.live = True
        side = "request" if request else "response"
        before = getattr(current, side).get_state()
        await self._invoke(hook, current)
        edited = getattr(current, side)
        if callable(edited.stream):
            raise NotImplementedError("`stream` can be True, but not a function")
        # Nobody could resume an intercepted flow.
        reply = {"killed": bool(current.error) or current.intercepted, "stream": bool(edited.stream)}
        changes = {side: state} if (state := edited.get_state()) != before else {}
        return (
            reply
            | changes
            | ({"response": current.response.get_state()} if request and current.response else {})
        )

    async def _invoke(self, hook: str, *arguments: object) -> None:
        with suppress(exceptions.AddonHalt):
            await self._master.addons.invoke_addon(self._module, hooks.all_hooks[hook](*arguments))

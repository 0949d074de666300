"""Runs the HTTP hooks of mitmproxy addons on a request and its response. Each addon is in a process of its own.

An addon sees placeholders and never a secret. What it returns is validated like a client's or an origin's message.
If it raises, hangs or dies, the request is refused.
"""

import asyncio
import itertools
import os
import socket
import time
from typing import Any

from mitmproxy.http import Headers, Request, Response

from sandbox.egress.settings import AddonSource

from . import checks, limits, responses, streams
from .addon_protocol import HTTP_HOOKS, encode, read_message
from .checks import Destination
from .errors import MalformedError, ProxyError
from .launcher import Launcher
from .sockets import AsyncSocket

_flow_ids = itertools.count()


class AddonRefusalError(Exception):
    def __init__(self, reason: str, response: Response | None = None) -> None:
        super().__init__(reason)
        self.response = response


class Addon:
    """The proxy's end of one addon's process. It takes one call at a time, so a hang is blamed on the right request."""

    def __init__(
        self, number: int, source: AddonSource, supervisor: socket.socket, launcher: Launcher
    ) -> None:
        self.path, self.name = source.path, os.path.basename(source.path)
        self.hooks: set[str] = set()
        self._number, self._source, self._supervisor, self._launcher = number, source, supervisor, launcher
        self._sock: AsyncSocket | None = None
        self._lock = asyncio.Lock()
        self._last: asyncio.Task[dict[str, Any]] | None = None
        self._is_loaded = False

    async def call(self, hook: str, **fields: object) -> dict[str, Any]:
        """Raises AddonRefusalError if the addon fails."""
        async with self._lock:
            return await asyncio.shield(self._start_call(hook, fields))

    def notify(self, hook: str, **fields: object) -> None:
        """Call a hook that can change nothing any more."""
        self._start_call(hook, fields)

    async def stop(self) -> None:
        """After the calls that are under way."""
        await asyncio.wait([self._start_call("done", {})], timeout=1)

    def _start_call(self, hook: str, fields: dict[str, object]) -> asyncio.Task[dict[str, Any]]:
        """A task of its own, so that a client that leaves does not cut a message short."""
        task = asyncio.create_task(self._call_after(self._last, {"hook": hook, **fields}))
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        self._last = task
        return task

    async def _call_after(
        self, earlier: asyncio.Task[Any] | None, message: dict[str, object]
    ) -> dict[str, Any]:
        if earlier and not earlier.done():
            await asyncio.wait([earlier])
        del earlier
        try:
            async with asyncio.timeout(limits.ADDON_TIMEOUT_SECONDS):
                reply = await self._exchange(message)
        except (OSError, EOFError, ValueError) as error:
            self._restart()
            waited = f"did not finish in {limits.ADDON_TIMEOUT_SECONDS} s"
            raise self.refusal(waited if isinstance(error, TimeoutError) else "ended its process") from None
        if failure := reply.get("failure"):
            self._launcher.debug(f"the addon {self.name} failed:\n{reply.get('traceback')}")
            if message["hook"] != "load":  # Its text may quote the traffic, so it stays out of the record.
                self._launcher.warn(f"the addon {self.name} raised {failure}: {reply.get('detail')}")
            raise self.refusal(
                f"raised {str(failure)[:200]}" + f": {reply.get('detail')}" * (message["hook"] == "load")
            )
        return reply

    def refusal(self, what: str, response: Response | None = None) -> AddonRefusalError:
        return AddonRefusalError(f"the addon {self.name} {what}", response)

    async def _exchange(self, message: dict[str, object]) -> dict[str, Any]:
        if not self._sock:
            self._restart()
        assert self._sock
        if not self._is_loaded:
            source = self._source.source.encode("latin-1")
            loaded = await self._round_trip({"hook": "load", "path": self.path, "source": source})
            self._is_loaded = not loaded.get("failure")
            if message["hook"] == "load" or not self._is_loaded:
                return loaded
        return await self._round_trip(message)

    async def _round_trip(self, message: dict[str, object]) -> dict[str, Any]:
        assert self._sock
        await self._sock.write(encode(message))
        reply = await read_message(self._sock)
        if output := reply.get("output"):
            self._launcher.tell("say", text=f"{self.name}: {output}")
        return reply

    def _restart(self) -> None:
        """The supervisor kills the addon's process, and forks another."""
        if self._sock:
            self._sock.close()
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._supervisor, [self._number.to_bytes(2)], [theirs.fileno()])
        self._sock, self._is_loaded = AsyncSocket(ours), False

    async def load(self) -> None:
        reply = await self.call("load")
        self.hooks = set(reply["hooks"])
        if not self.hooks & HTTP_HOOKS:
            raise self.refusal(
                f"has none of the hooks {', '.join(sorted(HTTP_HOOKS))}, in itself or in `addons = [...]`"
            )
        if unused := reply["unused"]:
            self._launcher.tell(
                "say", text=f"these hooks of the addon {self.name} are never run: {', '.join(unused)}"
            )


class AddonFilter(streams.ClientFilter):
    """One exchange as the addons have edited it. A body is held back only for an addon that has the hook for it."""

    def __init__(self, addons: list[Addon], client: streams.ClientSide) -> None:
        super().__init__(client)
        self.editors: list[str] = []
        self._all, self._id = addons, next(_flow_ids)
        self._addons: list[Addon] = []  # Those that have seen the request.
        self._kept = [limits.KeptBytes(limits.MAX_ADDON_BODY_BYTES) for _ in range(2)]
        self._unsent: bytes | None = None  # What is left of a request's body that has been held back.
        self._held: Response | None = None
        self._waiting: list[Addon] = []  # Those that are still to see the held response, from the first.
        self._streamed: list[Addon] = []  # Those whose `response` hook runs at the end, with no body.
        self._error: str | None = None
        self._is_switched = False  # To WebSocket, whose frames pass unread.
        self.is_replaced = False  # Whether an addon's body has been sent in place of the origin's.

    # The request.

    async def run_request_hooks(self) -> Destination:
        """Each addon has run both of its hooks before the next one starts, so the last has the last word."""
        if not self.client.body_pending:
            self.request.timestamp_end = self.request.timestamp_start
        for addon in self._all:
            self._addons.append(addon)
            reply = await self._on_request(addon, "requestheaders")
            if "request" in addon.hooks:
                if self.request.raw_content is None and not reply.get("stream"):
                    await self._hold_request(addon)
                await self._on_request(addon, "request")
        self._unsent = self.request.raw_content
        return Destination(self.request.scheme, self.request.host, self.request.port)

    @property
    def trailers(self) -> Headers | None:
        return self.client.trailers if self._unsent is None else self.request.trailers

    @property
    def body_pending(self) -> bool:
        if self._unsent is None or self._is_switched:
            return self.client.body_pending
        return bool(self._unsent or self.trailers)

    async def receive(self) -> bytes:
        if self._unsent is None or self._is_switched:
            return await self.client.receive()
        data, self._unsent = self._unsent, b""
        return data

    async def _on_request(self, addon: Addon, hook: str) -> dict[str, Any]:
        before = self.request
        reply = await addon.call(hook, id=self._id, request=before.get_state())
        if reply.get("killed"):
            raise addon.refusal("refused it")
        if reply.get("response"):
            raise addon.refusal("answered it", self._checked_response(addon, reply["response"], None))
        if reply.get("request"):
            try:
                self.request = edited = _restore(Request, reply["request"], before)
                checks.validate_request(edited)
                destination = checks.validate_destination(edited.scheme, edited.host, edited.port)
                checks.normalise_request(edited, destination)
            except (ValueError, TypeError, KeyError, AttributeError) as error:
                self.request, cause = before, f": {error}" * isinstance(error, MalformedError)
                raise addon.refusal(f"made the request malformed{cause}") from None
            self.editors += [addon.path] * (addon.path not in self.editors)
        return reply

    async def _hold_request(self, addon: Addon) -> None:
        request, kept = self.request.copy(), self._kept[0]
        if request.headers.pop("expect", "").lower() == "100-continue":
            await self.client.send_response(Response.make(100, headers=Headers()), False)
        try:
            while data := await self.client.receive():
                self._keep(addon, kept, data)
        except MalformedError as error:
            raise ProxyError(400, str(error)) from None
        request.raw_content, request.trailers = bytes(kept.data), checks.filter_trailers(self.client.trailers)
        self.request, request.timestamp_end = request, time.time()

    # The response.

    async def send_response(self, response: Response, has_body: bool) -> None:
        if self._error or (response.status_code < 200 and response.status_code != 101):
            await self.client.send_response(response, has_body)
            return
        if not has_body and response.raw_content is None:
            response.raw_content, response.timestamp_end = b"", time.time()
        elif has_body:  # It comes through `send`.
            response.raw_content = None
        self._is_switched = response.status_code == 101
        self._waiting = [addon for addon in self._addons if addon.hooks & {"responseheaders", "response"}]
        await self._run_response_hooks(response)

    async def send(self, data: bytes) -> None:
        if self._held and not self._error:
            self._keep(self._waiting[0], self._kept[1], data)
        elif not self.is_replaced:
            await self.client.send(data)

    async def end(self, trailers: Headers | None) -> None:
        if self._held and not self._error:
            response, self._held = self._held, None
            response.raw_content, response.trailers = bytes(self._kept[1].data), trailers
            response.timestamp_end = time.time()
            response = await self._on_response(self._waiting.pop(0), "response", response)
            await self._run_response_hooks(response)
        elif not self.is_replaced:
            await self.client.end(trailers)
        for addon in self._streamed:
            addon.notify("response", id=self._id)

    async def _run_response_hooks(self, response: Response) -> None:
        """Until an addon needs a body that has not arrived yet."""
        was_streaming = response.raw_content is None
        while self._waiting:
            addon = self._waiting[0]
            response = await self._on_response(addon, "responseheaders", response)
            if "response" in addon.hooks and response.raw_content is not None:
                response = await self._on_response(addon, "response", response)
            elif "response" in addon.hooks and response.stream:
                self._streamed.append(addon)
            elif "response" in addon.hooks:
                self._held = response
                return
            self._waiting.pop(0)
        # An addon may have changed the method from or to HEAD.
        has_body = streams.may_have_body(self.client.request, response)
        if response.raw_content is None and has_body:
            await self.client.send_response(response, True)
        else:
            if has_body:
                response.headers["Content-Length"] = str(len(response.raw_content or b""))
            await streams.send_whole(self.client, response)
            self.is_replaced = was_streaming

    async def _on_response(self, addon: Addon, hook: str, response: Response) -> Response:
        try:
            reply = await addon.call(hook, id=self._id, response=response.get_state())
        except AddonRefusalError as refusal:
            raise AddonRefusalError(
                f"the response to a request that was sent is withheld: {refusal}"
            ) from None
        if reply.get("killed"):
            raise addon.refusal("refused the response to a request that was sent")
        if reply.get("response"):
            response = self._checked_response(addon, reply["response"], response)
        response.stream = bool(reply.get("stream"))
        return response

    def _checked_response(self, addon: Addon, state: dict[str, Any], before: Response | None) -> Response:
        try:
            response = _restore(Response, state, before)
            if before is None and response.raw_content is None:
                response.content = b""
            if before and before.status_code == 101 != response.status_code:
                raise addon.refusal("refused the response to a request that was sent")
            if not (
                200 <= response.status_code <= 999 or (before and before.status_code == response.status_code)
            ):
                raise ValueError
            fields = responses.repair_fields(response.headers.fields)
            response.headers = fields if self._is_switched else checks.strip_hop_by_hop(fields)
            if response.trailers:
                response.trailers = checks.strip_hop_by_hop(responses.repair_fields(response.trailers.fields))
            response.data.reason = b" ".join(response.data.reason.split())
        except (ValueError, TypeError, KeyError, AttributeError):
            raise addon.refusal("made the response malformed") from None
        return response

    # Both.

    def on_error(self, message: str) -> None:
        self._error = message

    def close(self) -> None:
        for addon in self._addons:
            addon.notify("forget", id=self._id, error=self._error)
        for kept in self._kept:
            kept.release()

    def _keep(self, addon: Addon, kept: limits.KeptBytes, data: bytes) -> None:
        kept.add(data)
        if not kept.is_whole:
            limit = f"{limits.MAX_ADDON_BODY_BYTES >> 20} MiB each, {limits.MAX_KEPT_BYTES >> 20} MiB at once"
            raise addon.refusal(
                f"reads whole bodies, and this one is over the limit ({limit}); it can set `stream = True`"
            )


def _restore[M: (Request, Response)](kind: type[M], state: dict[str, Any], before: M | None) -> M:
    """An addon's message, with framing that fits its body."""
    message: M = kind.from_state(state)
    length = before.headers.get("content-length") if before else None
    if not isinstance(message.raw_content, bytes | None):
        raise TypeError
    if before and message.raw_content is None:
        message.raw_content = before.raw_content
    if not before or message.raw_content != before.raw_content:
        length = str(len(message.raw_content or b""))
    message.headers.pop("transfer-encoding", None)
    if length is None:
        message.headers.pop("content-length", None)
    else:
        message.headers["Content-Length"] = length
    return message

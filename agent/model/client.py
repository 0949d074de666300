"""The one implementation of `Model`: an API's adapter on a server, and what to do about each kind of error."""

import random
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sandbox.policy.agent_tables import AgentSettings

from ..core.conversation import Item
from ..core.events import Notice, Retrying
from ..core.interrupt import Interrupt
from . import chat, history, messages, responses
from .errors import ServerError
from .protocol import Adapter, ContextFull, ModelError, ModelOptions, ModelRequest, PolicyBlock, Reply, Show
from .server import ModelConnection, NoAnswer

if TYPE_CHECKING:
    from ..core.recorded_http import LogCall

ADAPTERS: dict[str, Adapter] = {"responses": responses, "chat": chat, "anthropic": messages}
FIRST_DELAY, _MAX_DELAY = 0.5, 60.0
MAX_WAIT = 300  # Seconds. If a server asks for more, the task ends.
_MAX_REPLY_TOKENS = 64_000
_REJECTED = (400, 404, 413, 415, 422, 500)  # Local servers answer 500 to a request that they cannot render.
_STAYS = "\nwhat was refused stays in this conversation, so start a new run, or in a chat use /clear"
_OTHER_APIS = {
    "responses": "check that --base-url ends in /v1, or try --api chat or --api anthropic",
    "chat": "check that --base-url ends in /v1, or try --api responses or --api anthropic",
    "anthropic": "try --api chat or --api responses, with /v1 at the end of --base-url",
}


class ModelClient:
    """Calls are streamed, stateless and interruptible. Several threads may make them at once."""

    def __init__(self, settings: AgentSettings, environ: Mapping[str, str], log_call: "LogCall") -> None:
        self._settings, self._adapter = settings, ADAPTERS[settings.api]
        self._server = ModelConnection(settings, environ, log_call)
        self.api: str = settings.api
        self.name, self.url = settings.model or settings.provider.model, self._server.url
        self.context_window = settings.context_window
        # What the server's errors have shown of each model.
        self._lacking: dict[str, frozenset[str]] = {}
        self._reply_limits: dict[str, int] = {}

    def close(self) -> None:
        self._server.close()

    def respond(self, request: ModelRequest, interrupt: Interrupt, show: Show) -> Reply:
        original, attempt, removals = request.items, 0, list[str]()
        while True:
            options = self._options()
            try:
                reply = self._call(request, options, interrupt, show)
            except NoAnswer as error:
                problem, wait = ModelError(str(error)), None
            except ServerError as error:
                problem, wait = self._explain(error), error.wait
                if isinstance(problem, PolicyBlock):
                    # Otherwise the image would block every later task too.
                    problem.history = history.without_images(original) if error.says("image") else None
                    raise problem from None
                exhausted = attempt >= self._settings.retries or not error.is_transient
                if self._learn(error, request, options):
                    show(Retrying(f"adapting the request, as {_first_line(problem)}", attempt + 1, 0))
                    continue
                if removal := _remove_rejected(error, request.items, as_last_resort=exhausted):
                    request = replace(request, items=removal[1])
                    removals.append(f"going on without {removal[0]}, as {_first_line(problem)}")
                    show(Retrying(f"trying without {removal[0]}", attempt + 1, 0))
                    continue
                if not error.is_transient:
                    raise problem from None
            else:
                for text in removals:
                    show(Notice(text))
                return replace(reply, history=request.items) if removals else reply
            attempt += 1
            if wait and wait > MAX_WAIT:
                raise ModelError(
                    f"{problem}\nit asks for a wait of {wait:,.0f} s, which is too long; resume later"
                )
            if attempt > self._settings.retries:
                raise problem
            backoff = min(_MAX_DELAY, FIRST_DELAY * 2 ** (attempt - 1) * random.uniform(0.8, 1.2))
            delay = backoff if wait is None else wait + min(wait, 0.1)  # A named wait may be rounded down.
            show(Retrying(_first_line(problem), attempt, delay))
            interrupt.sleep(delay)

    def _options(self) -> ModelOptions:
        effort = self._settings.reasoning_effort
        # A fifth of the window is what compaction keeps free.
        max_tokens = min(self._reply_limits.get(self.name, _MAX_REPLY_TOKENS), self.context_window // 5)
        wants_summary = effort != "none" and (bool(effort) or self._server.is_providers_own)
        return ModelOptions(
            self.name, effort, wants_summary, max_tokens, self._lacking.get(self.name, frozenset())
        )

    def _body(self, request: ModelRequest, options: ModelOptions) -> dict[str, Any]:
        fields = {"model": options.name, "stream": True} | self._adapter.body(request, options)
        return {name: value for name, value in fields.items() if name not in options.lacking}

    def _call(self, request: ModelRequest, options: ModelOptions, interrupt: Interrupt, show: Show) -> Reply:
        body, url = self._body(request, options), self._server.shown_url
        interrupt.check()
        try:
            with closing(self._server.stream(self._adapter.PATH, body, interrupt)) as events:
                reply = self._adapter.read_reply(events, show)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            detail = self._server.redact(repr(error))[:500]
            raise ModelError(f"{url} does not answer as {self._adapter.TITLE} does: {detail}") from None
        if reply is None:
            raise NoAnswer("the server's stream ended before the response did")
        if reply.refusal:
            block = PolicyBlock(
                f"{options.name} refused the request: {self._server.redact(reply.refusal)[:500]}{_STAYS}"
            )
            block.usage = reply.usage
            raise block
        while reply.items and reply.items[-1]["type"] == "reasoning":
            reply.items.pop()  # Servers reject reasoning that nothing follows.
        return reply

    def _learn(self, error: ServerError, request: ModelRequest, options: ModelOptions) -> bool:
        """Note the limits that an error names. Returns whether the request is now worth another try."""
        if error.is_overflow:
            self.context_window = min(self.context_window, error.number("window") or self.context_window)
            if not error.says("counts_reply"):
                return False
        elif error.status not in _REJECTED:
            return False
        elif limit := error.number("max_tokens"):
            self._reply_limits[options.name] = min(limit, options.max_tokens)
        sent = self._body(request, options)
        for feature in () if error.is_overflow else error.features():
            if self._body(request, replace(options, lacking=options.lacking | {feature})) != sent:
                self._lacking[options.name] = self._options().lacking | {feature}
                break
        return self._body(request, self._options()) != sent

    def _explain(self, error: ServerError) -> ModelError:
        server = self._server
        what = "reported" if error.in_stream else f"answered {error.status}"
        said = server.redact(error.detail)[:500] + server.redact(f" ({error.code})" if error.code else "")
        message = f"{server.shown_url} {what}: {said}"
        if error.says("blocked"):
            return PolicyBlock(
                f"{message}\nthe provider's policy blocks this request, so it is not sent again{_STAYS}"
            )
        if error.says("quota") or error.status == 402:
            return ModelError(
                f"{message}\nthe account of the key in {server.key_variable} is out of credit or quota"
            )
        if error.is_overflow or error.status == 413:
            return ContextFull(
                f"{message}\nset agent.context_window to the model's true size, or give it more"
            )
        if error.status in (401, 403):
            return ModelError(f"{message}\ncheck the key in {server.key_variable}")
        if error.status == 404 and error.says("unknown_model") and not error.says("other_api"):
            return ModelError(f"{message}\nname one of its models with --model, or in a chat with /model")
        if error.status in (404, 405, 501) or error.says("other_api"):
            title, url = self._adapter.TITLE.removeprefix("the "), server.shown_url + self._adapter.PATH
            return ModelError(f"{message}\nit has no {title} at {url}: {_OTHER_APIS[self.api]}")
        return ModelError(message)


def _remove_rejected(
    error: ServerError, items: list[Item], *, as_last_resort: bool
) -> tuple[str, list[Item]] | None:
    """What may have caused the error, and the items without it. Kept, it would fail every later request too."""
    if error.status not in _REJECTED or error.is_overflow or error.says("quota"):
        return None
    if error.says("reasoning") and (kept := history.without_reasoning(items)) != items:
        return "the earlier reasoning", kept
    if error.says("too_many_images") and (kept := history.without_seen_images(items)) != items:
        return "the earlier images", kept
    # Not every server says that it is the image.
    suspect = error.says("image") or (as_last_resort and error.status != 404)
    return ("an image", kept) if suspect and (kept := history.without_images(items)) != items else None


def _first_line(error: ModelError) -> str:
    return str(error).partition("\n")[0]

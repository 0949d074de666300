"""The config tables that only the agent reads."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, get_args

from sandbox.policy.extension_tables import ExtensionTables
from sandbox.policy.table import (
    AfterValidator,
    BeforeValidator,
    Field,
    Size,
    Table,
    Text,
    Variable,
    lower_case,
)
from sandbox.util import regex
from sandbox.util.errors import PolicyError

# Keys that a workspace's own file may set without `sandbox trust`, because they only restrict.
NARROWING = frozenset({"permissions.deny", "permissions.ask"})

# The tools whose rules name a path, in lower case.
PATH_TOOLS = frozenset({"read", "glob", "grep", "edit", "multiedit", "write", "applypatch"})

Mode = Literal["auto", "ask", "acceptEdits", "plan"]
MODES: tuple[Mode, ...] = get_args(Mode)
STRICTEST_FIRST = ("plan", "ask", "acceptEdits", "auto")


class ModelProvider(NamedTuple):
    """The defaults of an API, as in its provider's SDK."""

    url: str
    url_variable: str
    key_variables: tuple[str, ...]  # The first that is set is used.
    model: str


OPENAI = ModelProvider("https://api.openai.com/v1", "OPENAI_BASE_URL", ("OPENAI_API_KEY",), "gpt-6.2-sol")
ANTHROPIC = ModelProvider(
    "https://api.anthropic.com",
    "ANTHROPIC_BASE_URL",
    ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    "claude-opus-5-6",
)
Api = Literal["responses", "chat", "anthropic"]
_PROVIDERS = {"responses": OPENAI, "chat": OPENAI, "anthropic": ANTHROPIC}
_LOCAL_URL = regex.lazy(r"(?i)https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?(/|$)")


def without_other_provider(earlier: dict[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """The `earlier` tables, less the server, key and model that they name for another provider's API than `later`.

    Otherwise one provider's key would go to the other's server.
    """
    old, new = (_PROVIDERS.get(tables.get("agent", {}).get("api")) for tables in (earlier, later))
    url = earlier.get("agent", {}).get("base_url")
    if (
        url
        and not old
        and new is ANTHROPIC
        and "base_url" not in later["agent"]
        and not _LOCAL_URL.match(url)
    ):
        raise PolicyError(
            f"the config does not say which API {url} speaks, so Anthropic's key is not sent there\n"
            "add `api` beside its `base_url`, or pass --base-url"
        )
    if not old or not new or old is new:
        return earlier
    dropped = ("base_url", "api_key_env", "model")
    return earlier | {"agent": {key: value for key, value in earlier["agent"].items() if key not in dropped}}


def split_rule(text: str) -> tuple[str, str | None]:
    """Split `Tool` or `Tool(specifier)`. `Tool(*)` means the same as `Tool`."""
    match = re.fullmatch(r"([\w*.-]+)\s*(?:\((.*)\))?", text.strip(), re.DOTALL)
    if not match or len(text) > 8192 or "\0" in text:
        raise ValueError(f"bad rule {text[:100]!r}: write Tool or Tool(specifier), as in Bash(npm run *)")
    specifier = (match[2] or "").strip()
    return match[1], None if specifier in ("", "*") else specifier


def rule_glob(specifier: str | None) -> str:
    """A rule's path as `filesystem.hide` and `filesystem.protect` spell it."""
    pattern = (specifier or "**").rstrip("/") or "**"
    if pattern.startswith("//"):
        return "/" + pattern.lstrip("/")
    if pattern.startswith("/"):
        return "." + pattern
    return pattern if "/" in pattern or pattern in ("~", ".", "..") else f"**/{pattern}"


def _rule(text: str) -> str:
    split_rule(text)
    return text.strip()


def _mode(value: object) -> object:
    return {mode.lower(): mode for mode in MODES}.get(re.sub(r"[\s_-]", "", str(value)).lower(), value)


def _url(text: str) -> str:
    if not re.fullmatch(r"(?i)https?://[^\s/@?#]+(/[^\s?#]*)?", text.strip()):
        raise ValueError("write a URL such as http://localhost:1234/v1, with no password or query")
    return text.strip().rstrip("/")


_Rules = tuple[Annotated[str, AfterValidator(_rule)], ...]
_Url = Annotated[str, AfterValidator(_url)]


class AgentSettings(Table):
    api: Annotated[Api, BeforeValidator(lower_case)] = Field("responses", description="The model's API.")
    model: Text | None = Field(None, description="The model's name.")
    base_url: _Url | None = Field(None, description="The model's server, as that API's own SDK takes it.")
    api_key_env: Variable = Field("OPENAI_API_KEY", description="The variable that holds the model's key.")
    reasoning_effort: Text | None = Field(None, description="Passed to the model, such as 'low' or 'high'.")
    developer_instructions: Text = Field("", description="Standing instructions for the model.")
    skip_hooks: tuple[Text, ...] = Field((), description="Guards of Claude Code's files to run without.")
    max_turns: int = Field(200, gt=0, description="How many model calls a task may make.")
    max_tokens: int | None = Field(None, gt=0, description="How many tokens a task may use, in and out.")
    context_window: int = Field(128_000, ge=2048, description="The model's context, in tokens.")
    max_output: Size = Field(30_000, description="How much of one tool's output the model is shown.")
    retries: int = Field(5, ge=0, le=100, description="How often a failed model call is tried again.")
    tools: dict[str, bool] = Field({}, description="Switch tools off by name, as in WebFetch = false.")
    fetch: Literal["direct", "tavily"] = Field("direct", description="How WebFetch gets a page.")
    tavily_url: _Url = Field("https://api.tavily.com", description="Where Tavily's API is.")

    def model_post_init(self, _: object) -> None:
        if "api_key_env" not in self.model_fields_set:  # It stays unset, so a later layer's API changes it.
            vars(self)["api_key_env"] = self.provider.key_variables[0]

    @property
    def provider(self) -> ModelProvider:
        return _PROVIDERS[self.api]

    @property
    def key_variables(self) -> tuple[str, ...]:
        """The variables that may hold the model's key."""
        return (self.api_key_env,) if "api_key_env" in self.model_fields_set else self.provider.key_variables


class PermissionSettings(Table):
    mode: Annotated[Mode, BeforeValidator(_mode)] = Field(
        "auto", description="Which tool calls need approval."
    )
    allow: _Rules = Field((), description="Calls that need no approval, such as Bash(npm run *).")
    ask: _Rules = Field((), description="Calls that always need approval.")
    deny: _Rules = Field((), description="Calls that are refused. A bare name removes the tool.")


class AgentTables(ExtensionTables):
    """The base of `Policy`: each field here is a top-level table of the config."""

    agent: AgentSettings = Field(default_factory=AgentSettings)
    permissions: PermissionSettings = Field(default_factory=PermissionSettings)

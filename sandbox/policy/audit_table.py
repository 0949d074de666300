"""The `[audit]` table."""

import os
import re
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from sandbox.policy.table import PathText, Table

_SCHEMES = ("syslog+udp", "syslog+tcp", "syslog+tls", "syslog+unix", "http", "https")


def _url(text: str) -> str:
    # No message repeats the URL, which may hold a token.
    text = text.strip()
    try:
        url = urlsplit(text)
        located = url.path.startswith("/") and not url.netloc if url.scheme == "syslog+unix" else url.hostname
        valid = url.scheme in _SCHEMES and located and url.port != 0 and re.fullmatch("[!-~]+", text)
    except ValueError:
        valid = False
    if not valid:
        raise ValueError(
            "write syslog+udp://HOST, syslog+tcp://HOST, syslog+tls://HOST, syslog+unix:///PATH "
            "or, for OTLP, https://HOST/v1/logs; HOST may have a :PORT"
        )
    if "@" in url.netloc:
        raise ValueError('credentials go in headers, as in headers = { Authorization = "Bearer ..." }')
    return text


def _headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not re.fullmatch(r"[\w-]+", name, re.ASCII) or not re.fullmatch("[ -~]*", value.strip()):
            raise ValueError(f"the header {name!r} must be one line of ASCII")
    return {name: value.strip() for name, value in headers.items()}


def _absolute(path: str) -> str:
    # A relative path would start in the workspace, where a run could plant a CA certificate of its own.
    if not os.path.isabs(path):
        raise ValueError("the path must be absolute")
    return path


class Collector(Table):
    url: Annotated[str, AfterValidator(_url)] = Field(
        description="syslog+udp://, syslog+tcp://, syslog+tls://, syslog+unix://, or an OTLP/HTTP URL."
    )
    headers: Annotated[dict[str, str], AfterValidator(_headers)] = Field(
        {}, repr=False, description="Headers for an OTLP collector. Their values are never recorded."
    )
    ca: Annotated[PathText, AfterValidator(_absolute)] | None = Field(
        None, description="A PEM file of CA certificates to trust in place of the system's."
    )

    @model_validator(mode="after")
    def _reject_unused_keys(self) -> Self:
        scheme = urlsplit(self.url).scheme
        if self.headers and scheme.startswith("syslog"):
            raise ValueError("syslog has no headers")
        if self.ca and scheme not in ("https", "syslog+tls"):
            raise ValueError("ca needs TLS: use https:// or syslog+tls://")
        return self


def _bare_url(value: object) -> object:
    return {"url": value} if isinstance(value, str) else value


class Audit(Table):
    # A list, because layers join their lists: no layer can replace or alter another layer's collector.
    forward: tuple[
        Annotated[Collector, BeforeValidator(_bare_url, json_schema_input_type=str | Collector)], ...
    ] = Field((), description="Collectors that get each event as it is written: URLs, or tables with a url.")

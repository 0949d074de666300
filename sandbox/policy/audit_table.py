"""The `[audit]` table."""

import os
import re
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from sandbox.policy.table import (
    AfterValidator,
    BeforeValidator,
    Field,
    PathText,
    Seconds,
    Size,
    Table,
    Text,
    WithJsonSchema,
    lower_case,
    model_validator,
)

_MAX_LABEL_LENGTH = 256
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


def _label_key(key: str) -> str:
    if not re.fullmatch(r"\w[\w./-]{0,63}", key := key.strip()):
        raise ValueError(f"{key!r:.80} is not a label's key: use at most 64 letters, digits and ._/-")
    return key


def _label_value(value: object) -> object:
    return (
        str(value).lower() if isinstance(value, int) else value.strip() if isinstance(value, str) else value
    )


def _short(value: str) -> str:
    if len(value) > _MAX_LABEL_LENGTH:
        raise ValueError(f"a label's value can have at most {_MAX_LABEL_LENGTH} characters")
    return value


LabelKey = Annotated[str, AfterValidator(_label_key)]
LabelValue = Annotated[
    Text,
    AfterValidator(_short),
    BeforeValidator(_label_value),
    WithJsonSchema({"type": "string", "maxLength": _MAX_LABEL_LENGTH}),
]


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
    format: Annotated[Literal["record", "ocsf"], BeforeValidator(lower_case)] = Field(
        "record", description="Send the record's own lines, which can be verified, or OCSF events."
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


def _with_unit(value: object) -> object:
    # Elsewhere a bare number is seconds, but `retention = 90` is meant as days, and would remove every record.
    # A float is what a policy that has been validated holds.
    if isinstance(value, int) or (isinstance(value, str) and not re.search("[a-z]", value, re.IGNORECASE)):
        raise ValueError(f"{value!r} has no unit: write one such as '90d'")
    if isinstance(value, str) and re.fullmatch(r"[\d.\s]+m\s*", value, re.IGNORECASE):
        raise ValueError(f"{value!r} could be minutes or months: write it in min or d, such as '180d'")
    return value


class Audit(Table):
    # A list, because layers join their lists: no layer can replace or alter another layer's collector.
    forward: tuple[
        Annotated[Collector, BeforeValidator(_bare_url, json_schema_input_type=str | Collector)], ...
    ] = Field((), description="Collectors that get each event as it is written: URLs, or tables with a url.")
    # These two count only in the user's own config and the system policy: see retention.py.
    backlog: Size = Field(
        1 << 30, description="How much may wait for one collector, such as '1G'. Only for your own config."
    )
    retention: Annotated[Seconds | None, BeforeValidator(_with_unit)] = Field(
        None, description="How long runs are kept, such as '90d'. Only for your own config."
    )
    labels: dict[LabelKey, LabelValue] = Field({}, description="Tags for the record, to search and group by.")
    trace: bool = Field(False, description="Record each program that starts, and each refused file access.")

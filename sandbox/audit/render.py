"""Describe events in words, for tables and the report. The text is untrusted: callers must escape it."""

import shlex

from sandbox.audit.reader import Event, as_int, as_strings, seconds, text
from sandbox.policy.units import show_size
from sandbox.util.text import pluralize


def duration(value: object) -> str:
    span = seconds(value)
    if span < 1:
        return f"{span * 1000:.0f} ms"
    if span < 120:
        return f"{span:.1f} s"
    return f"{span / 60:.0f} min" if span < 7200 else f"{span / 3600:.1f} h"


def ending(end: Event) -> str:
    """Say how a run ended, from its `end` event."""
    if end.get("error"):
        return "failed"
    if end.get("timed_out"):
        return "timed out"
    if end.get("signal"):
        return f"signal {text(end['signal'])}"
    return "closed" if end.get("exit_code") is None else f"exit {text(end['exit_code'])}"


def _host_port(event: Event) -> str:
    host, port = text(event.get("host")), text(event.get("port"))
    if port in ("", "0"):
        return host
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def target(event: Event) -> str:
    """Summarise a request, as in `GET example.com:443/index.html`."""
    verb = text(event.get("method")) or text(event.get("protocol")).upper()
    return f"{verb} {_host_port(event)}{text(event.get('path'))}".strip()


def label(event: Event) -> str:
    return text(event.get("verdict")) if event["type"] == "network" else str(event["type"])


def describe(event: Event) -> str:
    return ", ".join(filter(None, _parts(event)))


def _parts(event: Event) -> list[str]:
    def field(name: str, prefix: str = "") -> str:
        value = text(event.get(name))
        return value and prefix + value

    def list_field(name: str, prefix: str) -> str:
        return prefix + " ".join(as_strings(event[name])) if event.get(name) else ""

    elapsed = "" if event.get("duration") is None else duration(event["duration"])
    call = field("call", "call ")
    match event["type"]:
        case "network" | "outcome":
            count = as_int(event.get("count"), 1)
            sent, received = (show_size(as_int(event.get(name))) for name in ("sent", "received"))
            return [
                target(event),
                "inbound" if event.get("inbound") else "tunnelled" if event.get("tunnelled") else "",
                pluralize(count, "time") if count != 1 else "",
                field("reason") if event.get("verdict") != "allow" else "",
                field("status", "status "),
                f"sent {sent}, received {received}" if "sent" in event else "",
                *(elapsed, field("error"), list_field("secrets", "with secret ")),
                *(list_field("unreplaced", "unreplaced "), list_field("edited_by", "edited by "), call),
            ]
        case "start":
            who = f"{field('user')}@{field('machine')} in {field('workspace')}"
            return [
                shlex.join(as_strings(event.get("command"))),
                who,
                field("backend"),
                field("name", "named "),
            ]
        case "command":
            return [shlex.join(as_strings(event.get("argv"))), call]
        case "end":
            return [ending(event), field("error"), elapsed, list_field("quarantined", "quarantined ")]
        case "policy":
            return [list_field(name, f"{name} ") for name in ("allow", "deny", "publish", "remove")]
        case "checkpoint":
            return [f"signed up to here by key {field('key')[:16]}"]
        case "guard":
            return [field("path"), field("action")]
        case "proxy":
            return [field("state"), field("error")]
        case "model":
            tokens = (
                f"{as_int(event.get('input_tokens')):,} tokens in, {as_int(event.get('output_tokens')):,} out"
            )
            return [field("turn", "turn "), field("model"), tokens, elapsed]
        case "tool":
            return [f"{field('tool')} {field('summary')}".strip(), field("agent", "agent "), call]
        case "permission":
            return [f"{field('verdict')} {field('tool')}", field("rule", "rule "), field("reason"), call]
        case "tool_result":
            return ["ok" if event.get("ok") else "failed", elapsed, list_field("changed", "changed "), call]
    header_fields = ("v", "seq", "time", "run", "type", "prev")
    return [field(name, f"{name} ") for name in event if name not in header_fields]

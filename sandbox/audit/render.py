"""Describe events in words, for tables and the report. The text is untrusted: callers must escape it."""

import shlex
from collections.abc import Mapping

from sandbox.audit.query import labels_of, program_of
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
    """Summarise a request, as in `GET https://example.com:443/index.html`."""
    verb = text(event.get("method")) or text(event.get("protocol")).upper()
    scheme = f"{text(event['scheme'])}://" if event.get("scheme") else ""
    return f"{verb} {scheme}{_host_port(event)}{text(event.get('path'))}".strip()


def labels(pairs: Mapping[str, str]) -> str:
    return shlex.join(f"{key}={value}" for key, value in pairs.items())


def sender(event: Event) -> str:
    """Name an event's process and its nearest parents, as in `by python3 (pip) from sh from make`."""
    if not isinstance(process := event.get("process"), dict):
        return ""
    exe, name = text(process.get("exe")).rpartition("/")[2], text(process.get("name"))
    parents = (path.rpartition("/")[2] or "?" for path in as_strings(process.get("parents"))[:3])
    program = exe + f" ({name})" * (not exe.startswith(name)) if exe else name or "?"
    return " from ".join((f"by {program}", *parents)) + " on the host" * bool(process.get("outside"))


def label(event: Event) -> str:
    if event["type"] != "network":
        return str(event["type"])
    return "observed" if event.get("observed") else text(event.get("verdict"))


def describe(event: Event) -> str:
    return ", ".join(filter(None, _parts(event)))


def _parts(event: Event) -> list[str]:
    def field(name: str, prefix: str = "") -> str:
        value = text(event.get(name))
        return value and prefix + value

    def list_field(name: str, prefix: str) -> str:
        return prefix + " ".join(as_strings(event[name])) if event.get(name) else ""

    elapsed = "" if event.get("duration") is None else duration(event["duration"])
    call, count = field("call", "call "), as_int(event.get("count"), 1)
    repeats = pluralize(count, "time") if count != 1 else ""
    match event["type"]:
        case "network" | "outcome":
            sent, received = (show_size(as_int(event.get(name))) for name in ("sent", "received"))
            return [
                target(event),
                "inbound" if event.get("inbound") else "tunnelled" if event.get("tunnelled") else "",
                repeats,
                field("reason") if event.get("verdict") != "allow" else "",
                field("status", "status "),
                f"sent {sent}, received {received}" if "sent" in event else "",
                *(elapsed, field("error"), list_field("secrets", "with secret ")),
                *(
                    list_field("unreplaced", "unreplaced "),
                    list_field("misused", "with the misused placeholder of "),
                ),
                *(list_field("edited_by", "edited by "), field("purpose", "for the "), sender(event), call),
            ]
        case "start":
            who = f"{field('user')}@{field('machine')} in {field('workspace')}"
            return [
                shlex.join(as_strings(event.get("command"))),
                who,
                field("backend"),
                field("name", "named "),
                labels(labels_of(event)),
            ]
        case "ceiling":
            return [field("reason")]
        case "exec":
            return [shlex.join(as_strings(event.get("argv"))), program_of(event)[0], repeats, sender(event)]
        case "file":
            refusal = f"{field('access')} {field('path')}"
            return [refusal, repeats, field("reason"), field("fix", "to allow it: "), sender(event)]
        case "command":
            return [shlex.join(as_strings(event.get("argv"))), call]
        case "end":
            changed, total = as_strings(event.get("changed")), as_int(event.get("changed_count"))
            names = " ".join(changed[:10]) + " ..." * (total > 10)
            return [
                *(ending(event), field("error"), elapsed, list_field("quarantined", "quarantined ")),
                f"changed {pluralize(total, 'file')}: {names}" if changed else "",
            ]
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
            return [field("turn", "turn "), field("model"), tokens, elapsed, field("error")]
        case "tool":
            return [f"{field('tool')} {field('summary')}".strip(), field("agent", "agent "), call]
        case "permission":
            return [f"{field('verdict')} {field('tool')}", field("rule", "rule "), field("reason"), call]
        case "tool_result":
            return ["ok" if event.get("ok") else "failed", elapsed, list_field("changed", "changed "), call]
    header_fields = ("v", "seq", "time", "run", "type", "prev")
    return [field(name, f"{name} ") for name in event if name not in header_fields]

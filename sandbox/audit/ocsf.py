"""Export network events as HTTP, DNS and Network Activity of the Open Cybersecurity Schema Framework."""

import re
from collections.abc import Iterable, Iterator
from ipaddress import ip_address
from typing import Any

from sandbox.audit import render, times
from sandbox.audit.reader import Event, as_int, as_strings, seconds, text
from sandbox.util import version

VERSION = "1.6.0"
# In the order of HTTP Activity's ids, 1 to 9.
_METHODS = ("CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "POST", "PUT", "TRACE", "PATCH")
_LABEL = "[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_HOSTNAME = re.compile(rf"{_LABEL}(?:\.{_LABEL})*", re.IGNORECASE | re.ASCII)
# The class's id and name, the activity's id and name, and the fields that are specific to the class.
_Activity = tuple[int, str, int, str, dict[str, Any]]


class Exporter:
    """Exports one audit log. Each OCSF event names the user and machine, taken from the `start` event."""

    def __init__(self) -> None:
        self._start: Event = {}

    def track_start(self, events: Iterable[tuple[Event, bytes]]) -> Iterator[tuple[Event, bytes]]:
        """Pass events through, and remember `start` before a query can filter it out."""
        for event, line in events:
            if event["type"] == "start":
                self._start = event
            yield event, line

    def export(self, rows: Iterable[Event]) -> Iterator[dict[str, Any]]:
        return (self._event(row) for row in rows if row["type"] in ("network", "outcome"))

    def _event(self, row: Event) -> dict[str, Any]:
        allowed = row.get("verdict") == "allow"
        succeeded = allowed and not row.get("error")
        class_uid, class_name, activity_id, activity, class_fields = _activity(row, allowed)
        event = {
            "category_uid": 4,
            "category_name": "Network Activity",
            "class_uid": class_uid,
            "class_name": class_name,
            "activity_id": activity_id,
            "activity_name": activity,
            "type_uid": class_uid * 100 + activity_id,
            "time": times.milliseconds(row["time"]),
            "severity_id": 1 if allowed else 2,
            "severity": "Informational" if allowed else "Low",
            "action_id": 1 if allowed else 2,
            "action": "Allowed" if allowed else "Denied",
            "disposition_id": 1 if allowed else 2,
            "disposition": "Allowed" if allowed else "Blocked",
            "status_id": 1 if succeeded else 2,
            "status": "Success" if succeeded else "Failure",
            "status_detail": text(row.get("error") or row.get("reason")),
            "message": render.describe(row),
            "count": as_int(row.get("count")) or None,
            "duration": round(seconds(row["duration"]) * 1000) if "duration" in row else None,
            "metadata": {
                "version": VERSION,
                "profiles": ["host", "security_control"],
                "product": {
                    "name": "sandbox",
                    "vendor_name": "sandbox-first",
                    "version": version.VERSION,
                },
                "uid": f"{row['run']}-{as_int(row.get('seq'))}",
                "correlation_uid": row["run"],
                "sequence": as_int(row.get("seq")),
                "original_time": row["time"],
            },
            "actor": {"user": {"name": text(self._start.get("user"))}, "session": {"uid": row["run"]}},
            "src_endpoint": _endpoint(text(self._start.get("machine"))) | {"uid": row["run"]},
            "firewall_rule": {"name": text(row.get("rule"))},
            "unmapped": {name: row.get(name) for name in ("call", "tunnelled", "fix")}
            | {name: as_strings(row.get(name)) or None for name in ("secrets", "unreplaced", "edited_by")},
        }
        return _drop_empty(event | class_fields)


def _activity(row: Event, allowed: bool) -> _Activity:
    host, method = text(row.get("host")), text(row.get("method"))
    if row.get("protocol") == "dns":
        # The schema requires a well-formed host name, and a lookup is often refused for being malformed.
        name = _endpoint(host).get("hostname", "malformed.invalid")
        return 4003, "DNS Activity", 1, "Query", {"query": {"hostname": name}}
    port = port if 0 < (port := as_int(row.get("port"))) < 65536 else None
    class_fields: dict[str, Any] = {
        "dst_endpoint": {"ip": _parse_ip(text(row.get("address")))} | _endpoint(host) | {"port": port},
        "connection_info": {
            "direction_id": 1 if row.get("inbound") else 2,
            "direction": "Inbound" if row.get("inbound") else "Outbound",
            "protocol_name": "udp" if row.get("protocol") == "udp" else "tcp",
        },
    }
    if "sent" in row:
        sent, received = as_int(row["sent"]), as_int(row.get("received"))
        class_fields["traffic"] = {"bytes_out": sent, "bytes_in": received, "bytes": sent + received}
    if not method:
        activity = (5, "Refuse") if not allowed else (6, "Traffic") if "sent" in row else (1, "Open")
        return 4001, "Network Activity", *activity, class_fields
    known = method in _METHODS
    url = {"hostname": _endpoint(host).get("hostname"), "port": port, "path": text(row.get("path")) or "/"}
    class_fields["http_request"] = {"http_method": method if known else None, "url": url}
    class_fields["http_response"] = {"code": as_int(row.get("status")) or None}
    activity = (_METHODS.index(method) + 1, method.title()) if known else (99, method)
    return 4002, "HTTP Activity", *activity, class_fields


def _parse_ip(address: str) -> str | None:
    try:
        return str(ip_address(address.strip("[]")))
    except ValueError:
        return None


def _endpoint(host: str) -> dict[str, str]:
    if address := _parse_ip(host):
        return {"ip": address}
    return (
        {"hostname": host} if len(host) < 254 and _HOSTNAME.fullmatch(host) else {"name": host or "unknown"}
    )


def _drop_empty(fields: dict[str, Any]) -> dict[str, Any]:
    """Drop empty values at every depth, since the schema allows no nulls."""
    inner = (
        (name, _drop_empty(value) if isinstance(value, dict) else value) for name, value in fields.items()
    )
    return {name: value for name, value in inner if value not in (None, "", {})}

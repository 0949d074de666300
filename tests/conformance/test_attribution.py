"""What the audit log says of each request: its process, and whether it was only observed or misused a secret."""

import json
import os
import urllib.request

import jsonschema
import pytest
from support.env import SECRET, ok, put
from support.origins import NAME, Origin, network_events
from support.records import ROOT

from sandbox import Policy
from sandbox.runtime.internal_api import InternalSandbox
from sandbox.runtime.run_config import RunConfig

CLIENT = """#!/usr/bin/env python3
import ctypes, os, socket, sys, urllib.request
print(os.getpid())
(datagrams := socket.socket(type=socket.SOCK_DGRAM)).sendto(b"a", ("192.0.2.1", 123))
urllib.request.urlopen(sys.argv[1] + "/script")
ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE
urllib.request.urlopen(sys.argv[1] + "/undumpable")
"""


def fit_the_schema(env):
    validator = jsonschema.Draft202012Validator(json.loads((ROOT / "docs/record.schema.json").read_text()))
    return all(validator.is_valid(event) for event in env.events() if event["type"] in ("network", "outcome"))


@pytest.mark.not_on("seatbelt", "gvisor")
def test_each_kind_of_event_names_its_process(backend_env):
    env, origin, plain = backend_env, Origin(backend_env), Origin(backend_env, "plain.test", tls=False)
    put(env.work / "client", CLIENT, 0o755)
    script = f"""curl -s {origin.url}/tls --next -s --noproxy '*' {plain.url}/direct >&2
        curl -s https://refused.test; getent hosts unknown.test; ./client {plain.url}; true"""
    network = origin.network | {"allow": [origin.authority, plain.authority]}
    network["resolve"] = dict.fromkeys((NAME, plain.name), "127.0.0.1")
    with InternalSandbox(RunConfig(Policy(**env.settings, network=network), env.work)) as box:
        pid = int(box.run(["bash", "-c", script]).stdout)
        with box.open_host_endpoint() as endpoint:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({"http": endpoint.proxy_url}))
            opener.open(f"{plain.url}/ours").close()
    events = {event.get("path") or event["host"]: event for event in network_events(env)}
    processes = {key: event.get("process") for key, event in events.items()}
    programs = {key: os.path.basename(process["exe"])[:6] for key, process in processes.items() if process}
    assert programs.pop("/undumpable", "python") == "python" and "/undumpable" in plain.paths
    assert programs == {
        **dict.fromkeys(("/tls", plain.name, "/direct", "refused.test"), "curl"),
        **dict.fromkeys(("/script", "192.0.2.1", "/ours"), "python"),
        "unknown.test": "getent",
    }
    assert (processes["/script"]["pid"], processes["/script"]["parents"]) == (pid, ["/usr/bin/bash"])
    assert [key for key, process in processes.items() if process and process.get("outside")] == ["/ours"]
    assert [events[key].get("scheme") for key in ("/tls", "/direct", "refused.test")] == [
        "https",
        "http",
        None,
    ]
    assert fit_the_schema(env)


@pytest.mark.not_on("seatbelt")
def test_observing_needs_no_rule_and_keeps_denials_the_hosts_ports_and_secrets(backend_env):
    env, origin = backend_env, Origin(backend_env)
    flags = [*origin.unlisted, "--observe", "--deny", f"{origin.authority}/denied"]
    flags += ["--secret", f"SERVICE_TOKEN@{NAME}", "--secret", "OTHER@other.test"]
    env.environ["OTHER"] = "fake-other-secret"
    script = f"""curl -s -H "Key: $SERVICE_TOKEN" -d $OTHER {origin.url}/proxied {origin.url}/denied
        curl -s --noproxy '' http://localhost:{origin.port}/loopback
        for try in 1 2; do curl -s --noproxy '*' {origin.url}/direct && break; sleep 1; done"""
    result = env.sh(script, flags)
    direct = ["/direct"] * (
        env.backend != "gvisor"
    )  # The proxy does not see its first try at an unusual port.
    assert ok(result) and origin.paths == ["/proxied", *direct] and SECRET not in str(origin.requests)
    observed = network_events(env, observed=True, verdict="allow", rule=None)
    assert [(event.get("path"), event["fix"]) for event in observed] == [
        ("/proxied", f"--allow {origin.authority}"),
        (None, f"--allow {NAME}"),
        *((path, f"--allow {origin.authority}") for path in direct),
    ]
    assert [(event["type"], event["misused"]) for event in env.events() if "misused" in event] == [
        ("outcome", ["OTHER"]),
        ("network", ["OTHER"]),
    ]
    assert result.stderr.count(f"no rule allows, to {origin.authority}\n") == 1
    assert f"sandbox learn {env.events()[0]['run']}" in result.stderr and fit_the_schema(env)

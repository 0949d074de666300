import json
import socket

import pytest
from support.env import ok, put, wait_for
from support.origins import Origin, credentials, daemon, free_port, trust_flags
from support.records import HOSTILE, Policy, Run, open_run

from sandbox import Sandbox
from sandbox.util import paths


def rsyslog(env, transport):
    port, udp, out = free_port(), free_port(), env.root / "syslog"
    certificate, key = credentials(env, "localhost")
    secure = 'StreamDriver.Name="ossl" StreamDriver.Mode="1" StreamDriver.AuthMode="anon"' * (
        transport == "tls"
    )
    config = f"""global(maxMessageSize="64k" DefaultNetstreamDriverCAFile="{trust_flags(env)[1]}"
            DefaultNetstreamDriverCertFile="{certificate}" DefaultNetstreamDriverKeyFile="{key}")
        module(load="imudp") input(type="imudp" address="127.0.0.1" port="{udp}")
        module(load="imtcp" {secure}) input(type="imtcp" address="127.0.0.1" port="{port}")
        template(name="t" type="string" string="%protocol-version% %app-name% %msgid% %msg%\\n")
        if $app-name == "sandbox" then action(type="omfile" file="{out}" template="t")"""
    daemon(env, ["/usr/sbin/rsyslogd", "-n", "-iNONE", "-f", put(env.root / "rsyslog.conf", config)], port)
    url = (
        f"syslog+{transport}://{'localhost' if secure else '127.0.0.1'}:{udp if transport == 'udp' else port}"
    )
    return {"url": url} | ({"ca": str(trust_flags(env)[1])} if secure else {}), out


@pytest.mark.parametrize("transport", ["udp", "tcp", "tls"])
def test_a_real_rsyslog_gets_every_line_as_it_was_written(env, transport):
    collector, out = rsyslog(env, transport)
    run = Run(HOSTILE, policy=Policy(audit={"forward": [collector]})).fetch("a.test")
    wait_for(lambda: out.exists() and "a.test" in out.read_text())
    run.end()
    wait_for(lambda: len(out.read_bytes().splitlines()) == 4)
    fields = [line.split(b" ", 3) for line in out.read_bytes().splitlines(keepends=True)]
    assert [each[3] for each in fields] == run.lines() and fields[1][:3] == [b"1", b"sandbox", b"network"]


def bodies(collector):
    logs = (json.loads(request["body"])["resourceLogs"] for request in collector.requests if request["body"])
    records = (
        each
        for sent in logs
        for resource in sent
        for scope in resource["scopeLogs"]
        for each in scope["logRecords"]
    )
    return [json.loads(each["body"]["stringValue"]) for each in records]


def test_otlp_is_retried_and_outlives_a_killed_launcher(env):
    collector, statuses = Origin(env, tls=False), [503]
    collector.routes["/v1/logs"] = lambda handler: handler.reply(b"{}", statuses.pop() if statuses else 200)
    target = {
        "url": f"http://127.0.0.1:{collector.port}/v1/logs",
        "headers": {"Authorization": "Bearer fake-token"},
    }
    process, run = open_run(env, {"forward": [target]})
    process.kill()
    wait_for(lambda: len(collector.requests) > 1 and bodies(collector)[-1]["seq"] == 3)
    assert collector.requests[-1]["headers"]["authorization"] == "Bearer fake-token"
    assert "fake-token" not in json.dumps(env.events(run))


def test_the_ceiling_can_require_it(env, monkeypatch):
    collector = Origin(env, tls=False)
    ceiling = put(env.root / "policy.toml", f'audit.forward = ["http://127.0.0.1:{collector.port}/v1/logs"]')
    monkeypatch.setattr(paths, "SYSTEM_POLICY", ceiling)
    Sandbox(Policy(audit={"forward": []})).close()
    assert wait_for(lambda: [event for event in bodies(collector) if event["type"] == "end"])


def test_a_dead_or_silent_collector_stalls_nothing_and_loses_nothing_here(env):
    silent = env.cleanup.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    urls = [f"http://127.0.0.1:{silent}/v1/logs", f"syslog+tcp://127.0.0.1:{free_port()}"]
    put(env.home / ".config/sandbox/config.toml", f"audit.forward = {json.dumps(urls)}")
    assert ok(env.run("echo", "ran")) == "ran\n"
    ok(env.cli("verify", "last"))

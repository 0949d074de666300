"""Throughput, as curl itself times it, so that start-up is left out."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from bench.rows import Row
from bench.stage import Argv, Stage, free_port

CURL = ("curl", "-fsS", "--noproxy", "", "-o", "/dev/null")


def request_rate(stage: Stage, before: Argv, count: int, *options: object) -> Callable[[], float]:
    command = [*before, *CURL, *options, "-w", "%{time_total}\n", f"{stage.origin}/small?[1-{count + 1}]"]
    return lambda: count / sum(map(float, stage.run(command).split()[1:]))


def _byte_rate(stage: Stage, before: Argv, *options: object) -> Callable[[], float]:
    command = [*before, *CURL, *options, "-w", "%{speed_download}", f"{stage.origin}/large"]
    return lambda: float(stage.run(command)) / 1e6


def measure(stage: Stage) -> Iterator[Row]:
    stage.warm_up()
    count, pinned = stage.size(2000, 20), ("--cacert", "ca.pem")
    peer = ("Codex", stage.codex_command(network=True)) if stage.codex else ("no sandbox", [])
    ours, port = stage.online(True), free_port()
    rates = stage.medians(
        {
            "bytes": _byte_rate(stage, ours, *pinned),
            "their bytes": _byte_rate(stage, peer[1], *pinned),
            "requests": request_rate(stage, ours, count, *pinned),
            "their requests": request_rate(stage, peer[1], count, *pinned),
        },
        9,
    )
    target = 1 if stage.codex else None
    yield Row("tunnelled download", rates["bytes"], peer[0], rates["their bytes"], "MB/s", target, True)
    yield Row("tunnelled requests", rates["requests"], peer[0], rates["their requests"], "/s", target, True)

    # At its best it streams bodies, logs nothing, and steers an HTTP/2 client to the origin's HTTP/1.
    settings = ("stream_large_bodies=1", f"ssl_verify_upstream_trusted_ca={stage.work}/ca.pem")
    mitmdump = [Path(sys.executable).with_name("mitmdump"), "-q", "--listen-host", "127.0.0.1", "-p", port]
    stage.serve([*mitmdump, *(word for each in settings for word in ("--set", each))], port)
    stock = ("-x", f"127.0.0.1:{port}", "--cacert", stage.home / ".mitmproxy/mitmproxy-ca-cert.pem")
    ours = stage.online(False)
    for version in ("1.1", "2"):
        option, client = f"--http{version}", f"HTTP/{version} client"
        rates = stage.medians(
            {
                "bytes": _byte_rate(stage, ours, option),
                "their bytes": _byte_rate(stage, [], option, *stock),
                "requests": request_rate(stage, ours, count // 2, option),
                "their requests": request_rate(stage, [], count // 2, option, *stock),
            },
            5,
        )
        for kind, name, unit in (("bytes", "download", "MB/s"), ("requests", "requests", "/s")):
            yield Row(
                f"inspected {name}, {client}",
                rates[kind],
                "mitmproxy",
                rates[f"their {kind}"],
                unit,
                0.9,
                True,
            )

"""Throughput, as curl itself times it, so that start-up is left out."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from bench.harness import SANDBOX, Argv, Harness, free_port
from bench.rows import Row

CURL = ("curl", "-fsS", "--noproxy", "", "-o", "/dev/null")
_HOLD_TUNNELS = """import socket, ssl, sys
port, at_once, more = map(int, sys.argv[1:])
context = ssl.create_default_context(cafile="ca.pem")
connect = lambda: socket.create_connection(("127.0.0.1", port), timeout=60)
secure = lambda sock: context.wrap_socket(sock, server_hostname="127.0.0.1")
def is_served(sock):
    with sock:
        sock.sendall(b"GET /small HTTP/1.0\\r\\n\\r\\n")
        return sock.recv(99).startswith(b"HTTP/1.1 200")
held = [secure(connect()) for _ in range(at_once)]
print("open"); input()
waiting = [connect() for _ in range(more)]
print(sum(map(is_served, held)) + sum(is_served(secure(sock)) for sock in waiting))"""


def request_rate(harness: Harness, before: Argv, count: int, *options: object) -> Callable[[], float]:
    command = [*before, *CURL, *options, "-w", "%{time_total}\n", f"{harness.origin}/small?[1-{count + 1}]"]
    return lambda: count / sum(map(float, harness.run(command).split()[1:]))


def _byte_rate(harness: Harness, before: Argv, *options: object) -> Callable[[], float]:
    command = [*before, *CURL, *options, "-w", "%{speed_download}", f"{harness.origin}/large"]
    return lambda: float(harness.run(command)) / 1e6


def measure(harness: Harness) -> Iterator[Row]:
    harness.warm_up()
    count, pinned = harness.size(2000, 20), ("--cacert", "ca.pem")
    peer = ("Codex", harness.codex_command(network=True)) if harness.codex else ("no sandbox", [])
    ours, port = harness.online(True), free_port()
    rates = harness.medians(
        {
            "bytes": _byte_rate(harness, ours, *pinned),
            "inspected": _byte_rate(harness, harness.online(False), "--http1.1"),
            "their bytes": _byte_rate(harness, peer[1], *pinned),
            "requests": request_rate(harness, ours, count, *pinned),
            "their requests": request_rate(harness, peer[1], count, *pinned),
        },
        9,
    )
    target = 1 if harness.codex else None
    yield Row("tunnelled download", rates["bytes"], peer[0], rates["their bytes"], "MB/s", target, True)
    yield Row("tunnelled requests", rates["requests"], peer[0], rates["their requests"], "/s", target, True)
    name, tunnel = "inspected download, HTTP/1.1 client", f"{peer[0]}, tunnelled"
    yield Row(name, rates["inspected"], tunnel, rates["their bytes"], "MB/s", target, True)
    yield from _many_tunnels(harness)

    # mitmproxy at its fastest: it streams bodies, logs nothing, and steers an HTTP/2 client to the origin's HTTP/1.
    settings = ("stream_large_bodies=1", f"ssl_verify_upstream_trusted_ca={harness.work}/ca.pem")
    mitmdump = [Path(sys.executable).with_name("mitmdump"), "-q", "--listen-host", "127.0.0.1", "-p", port]
    harness.serve([*mitmdump, *(word for each in settings for word in ("--set", each))], port)
    stock = ("-x", f"127.0.0.1:{port}", "--cacert", harness.home / ".mitmproxy/mitmproxy-ca-cert.pem")
    ours = harness.online(False)
    for version, factor in (("1.1", 5), ("2", 3)):
        option, client = f"--http{version}", f"HTTP/{version} client"
        rates = harness.medians(
            {
                "bytes": _byte_rate(harness, ours, option),
                "their bytes": _byte_rate(harness, [], option, *stock),
                "requests": request_rate(harness, ours, count // 2, option),
                "their requests": request_rate(harness, [], count // 2, option, *stock),
            },
            9,
        )
        for kind, name, unit, least in (
            ("bytes", "download", "MB/s", 0.9),
            ("requests", "requests", "/s", factor),
        ):
            yield Row(
                f"inspected {name}, {client}",
                rates[kind],
                "mitmproxy",
                rates[f"their {kind}"],
                unit,
                least,
                True,
            )

    yield from _cost_of_naming_the_process(harness, count // 4, stock)

    (addon := harness.root / "addon.py").write_text(
        "def request(flow):\n    flow.request.headers['A'] = 'b'\n"
    )
    tools = {
        "a capture": ("--capture", harness.root / "flows"),
        "an addon": ("--addon", addon),
        "neither": (),
    }
    commands = {name: harness.online(False, *flags) for name, flags in tools.items()}
    rates = harness.medians(
        {name: request_rate(harness, argv, count // 2, "--http1.1") for name, argv in commands.items()}, 5
    )
    get = (*CURL, f"{harness.origin}/small")
    ms = harness.medians({name: harness.timed([*argv, *get]) for name, argv in commands.items()}, 5, 0.25)
    for name in ("a capture", "an addon"):
        yield Row(
            f"inspected requests, with {name}", rates[name], "without", rates["neither"], "/s", None, True
        )
        yield Row(f"one HTTPS GET, with {name}", ms[name], "without", ms["neither"], "ms")


def _many_tunnels(harness: Harness) -> Iterator[Row]:
    """The first ones are open at once. Those beyond the proxy's limit must wait until these are closed."""
    at_once, more, port = harness.size(1000, 20), harness.size(500, 5), harness.origin.rpartition(":")[2]
    limited = ["env", "SANDBOX_WARM=0", "prlimit", "--nofile=4096:4096", *harness.online(True)]
    argv = [*limited, "python3", "-uc", _HOLD_TUNNELS, port, str(at_once), str(more)]
    with subprocess.Popen(argv, cwd=harness.work, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        assert run.stdout and run.stdout.readline()
        children = psutil.Process(run.pid).children()
        proxy = max(children, key=lambda child: child.num_fds())
        descriptors, threads, memory = proxy.num_fds(), proxy.num_threads(), proxy.memory_info().rss
        served = int(run.communicate(b"\n")[0])
    name = f"the proxy's descriptors, with {at_once:,} tunnels open"
    yield Row(name, descriptors, "its limit", 4096, "", 1)
    yield Row("its threads", threads, "the tunnels", at_once, "")
    yield Row("its memory", memory / 2**20, "its limit", 1024, "MiB", 1)
    yield Row(f"tunnels served, with {more} more at once", served, "all", at_once + more, "", 1, True)


def _cost_of_naming_the_process(harness: Harness, count: int, stock: Argv) -> Iterator[Row]:
    """It cannot be turned off, so the reference is a release without it. It is paid for each new connection."""
    ours, http1, closing = harness.online(False), "--http1.1", ("-H", "Connection: close")
    trials = {
        "each": request_rate(harness, ours, count // 5, http1, *closing),
        "mitmproxy": request_rate(harness, [], count // 5, http1, *closing, *stock),
    }
    if harness.baseline:
        released = [harness.baseline if word == SANDBOX else word for word in ours]
        trials |= {
            "their each": request_rate(harness, released, count // 5, http1, *closing),
            "one": request_rate(harness, ours, count, http1),
            "their one": request_rate(harness, released, count, http1),
        }
    rates, name = harness.medians(trials, 41), "requests that name their process"
    yield Row(f"{name}, a connection each", rates["each"], "mitmproxy", rates["mitmproxy"], "/s", 0.9, True)
    for key, how, target in (("one", "one connection", 0.95), ("each", "a connection each", None)):
        if theirs := rates.get(f"their {key}"):
            yield Row(f"{name}, {how}", rates[key], "the baseline", theirs, "/s", target, True)

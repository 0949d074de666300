"""What an update does to connections that are open."""

import threading

import pytest
from support.named import hold_open
from support.origins import Origin, nginx, tcp_server

from sandbox import Policy, Sandbox


def opened(box, *argv):
    process = box.spawn(argv, text=True)
    assert process.read(30)[0] == "first\n"
    return process


@pytest.mark.parametrize(
    ("change", "is_cut"),
    [
        ({"deny": ["origin.test"]}, True),
        ({"deny": ["origin.test/open"]}, True),
        ({"deny": ["127.0.0.0/8"]}, True),
        ({"remove": None}, True),
        ({"deny": ["origin.test/other", "POST origin.test", "other.test"]}, False),
    ],
    ids=["host", "path", "address", "removed", "unrelated"],
)
def test_a_download_is_cut_only_if_it_is_now_refused(env, change, is_cut):
    go_on = hold_open(origin := Origin(env))
    with Sandbox(Policy(network=origin.network)) as box:
        download = opened(box, "curl", "-sN", f"{origin.url}/open")
        box.update(**{key: rules or [origin.authority] for key, rules in change.items()})
        go_on.set()
        assert download.wait(30).stdout == ("" if is_cut else "second\n")
    [outcome] = [event for event in env.events() if event["type"] == "outcome"]
    assert outcome["error"] == ("it was cut by an update" if is_cut else None)


@pytest.mark.parametrize("denied", ["origin.test/path", "other.test"])
def test_a_tunnel_is_cut_by_a_rule_that_it_could_hide_from(env, denied):
    go_on = threading.Event()
    server = tcp_server(
        env, lambda client: (client.send(b"first\n"), go_on.wait(30), client.send(b"second\n"))
    )
    network = {"allow": [f"origin.test:{server.port}"], "resolve": {"origin.test": "127.0.0.1"}}
    with Sandbox(Policy(network=network)) as box:
        tunnel = opened(box, "bash", "-c", f"cat < /dev/tcp/origin.test/{server.port}")
        box.update(deny=[denied])
        go_on.set()
        assert tunnel.wait(30).stdout == ("second\n" if denied == "other.test" else "")


def test_a_connection_that_was_approved_once_obeys_a_later_denial(env):
    go_on = hold_open(origin := Origin(env))
    with Sandbox(Policy(network=origin.network | {"allow": []}), ask=lambda *_: "once") as box:
        download = opened(box, "curl", "-sN", f"{origin.url}/open")
        box.update(deny=[origin.name])
        go_on.set()
        assert download.wait(30).stdout == ""


def test_an_http2_client_cannot_go_on_with_its_pooled_connection_to_a_denied_address(env):
    port, network = nginx(env), Origin(env).network
    (env.work / "page").write_text("first\n")
    url = f"https://origin.test:{port}/project/page"
    with Sandbox(Policy(network=network | {"allow": [f"origin.test:{port}"]})) as box:
        client = opened(box, "curl", "-fsN", "--http2", "--rate", "30/m", url, url)
        box.update(deny=["127.0.0.1"])
        assert client.wait(30).stdout == ""

import socket

import pytest
from support.env import ok, wait_for
from support.named import Named
from support.origins import Origin, free_port

from sandbox import Policy, Sandbox, SandboxError


def test_an_update_that_fails_changes_nothing(env):
    origin = Origin(env, tls=False)
    with (
        Sandbox(Policy(network=origin.network | {"allow": []})) as box,
        socket.create_server(("127.0.0.1", 0)) as taken,
    ):
        with pytest.raises(SandboxError, match="cannot publish"):
            box.update(allow=[origin.authority], publish=[free := free_port(), taken.getsockname()[1]])
        socket.create_server(("127.0.0.1", free)).close()
        assert box.run(["curl", "-f", origin.url]).blocked and "policy" not in {
            e["type"] for e in env.events()
        }
        log = env.state / f"runs/{box.id}.jsonl"
        log.rename(log.with_suffix(".old")), log.with_suffix(".old").unlink()
        with pytest.raises(SandboxError, match="cannot write the record"):
            box.update(publish=[free])
        socket.create_server(("127.0.0.1", free)).close()


def test_what_an_update_opened_is_there_again_after_the_proxy_dies(env):
    origin = Origin(env, tls=False)
    box, fetch = Named(env).up(), f"curl -fsS http://localhost:{origin.port}"
    assert f"update dev --allow localhost:{origin.port}" in box.sh(fetch).stderr
    ok(box.cli("update", "--allow", f"localhost:{origin.port}"))
    assert ok(box.sh(fetch)) == "hello"
    env.kill_proxy()
    wait_for(lambda: box.events()[-1].get("state") == "restarted")
    wait_for(lambda: box.sh(fetch).stdout == "hello")
    ok(box.cli("update", "--remove", f"localhost:{origin.port}"))
    assert ok(box.sh(f"timeout 0.3 python3 -m http.server {origin.port}; echo $?")).endswith("124\n")


def test_questions_go_to_the_terminal_that_offered_and_stop_when_it_leaves(env):
    origin = Origin(env)
    box, fetch = Named(env).up(*origin.unlisted), f"curl -fsS {origin.url}"
    terminal = env.terminal(*box.args(fetch, ["--ask"]))
    terminal.expect(f"allow {origin.authority}?")
    terminal.type("once\n")
    terminal.expect("hello")
    assert terminal.wait() == 0 and "not on the allowlist" in box.sh(fetch).stderr
    with Sandbox.connect("dev", ask=lambda *_: "no") as client:
        assert client.run(["sh", "-c", fetch]).exit_code
    with Sandbox.connect("dev", ask=lambda *_: "once") as client:
        assert client.run(["sh", "-c", fetch]).stdout == b"hello"


def test_removing_a_rule_also_takes_back_an_approval(env):
    origin, answers = Origin(env), ["no", "run"]
    with Sandbox(Policy(network=origin.network | {"allow": []}), ask=lambda *_: answers.pop()) as box:
        assert box.run(["curl", origin.url]).stdout == b"hello"
        box.update(allow=[origin.authority]), box.update(remove=[origin.authority])
        assert box.run(["curl", origin.url]).exit_code and not answers

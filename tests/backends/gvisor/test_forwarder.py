"""Traffic through the forwarder and the bridge."""

from support.env import ok
from support.named import Named
from support.origins import Origin, free_port, tcp_server


def test_many_connections_at_once_carry_their_own_bytes(gvisor_env):
    def echo(connection):
        while data := connection.recv(65536):
            connection.sendall(data)

    port = tcp_server(gvisor_env, echo).port
    source = f"""import asyncio, os
async def one(size):
    data = b"\\0" + os.urandom(size)
    reader, writer = await asyncio.open_connection("127.0.0.1", {port})
    writer.write(data); writer.write_eof()
    return await reader.read() == data
async def main(): print(set(await asyncio.gather(one(8 << 20), *(one(9999) for _ in range(80)))))
asyncio.run(main())"""
    assert ok(gvisor_env.python(source, ["--allow", f"localhost:{port}"])) == "{True}\n"


def test_an_address_that_a_rule_names_leads_to_the_proxy(gvisor_env):
    """The request is denied, so nothing is sent to this address, which is reserved for documentation."""
    flags = ["--allow", "192.0.2.1:80", "--deny", "192.0.2.1:80/no"]
    assert "denied by the rule" in gvisor_env.sh("curl -s --noproxy '*' http://192.0.2.1/no", flags).stdout


def test_an_update_opens_a_port_of_the_host_unless_a_server_inside_has_it(gvisor_env):
    origin, taken, box = Origin(gvisor_env, tls=False), free_port(), Named(gvisor_env).up()
    ok(box.sh(f"exec python3 -m http.server -b 127.0.0.1 {taken}", ["--detach"]))
    ok(box.sh(f"until curl -fs localhost:{taken}; do sleep 0.1; done"))
    assert f"has port {taken}" in box.cli("update", "--allow", f"localhost:{taken}").stderr
    ok(box.cli("update", "--allow", rule := f"localhost:{origin.port}"))
    assert ok(box.sh(f"curl -s {rule}")) == "hello"
    ok(box.cli("update", "--remove", rule))
    assert box.sh(f"curl -s {rule}").returncode == 7

import sys
from types import SimpleNamespace

from sandbox_first_agent.extensions import custom
from support.env import ok, put
from support.origins import Origin
from support.scripted import call

from sandbox import Policy
from sandbox.policy.taint import Taint


def test_custom_tools_come_from_the_config_and_from_packages(env, agent, monkeypatch):
    site = env.root / "site"
    put(
        site / "packaged.py",
        'TOOL = {"description": "d", "command": ["sh", "-c", "echo packaged $SERVICE_TOKEN"]}',
    )
    put(site / "packaged-1.dist-info/METADATA", "Name: packaged\nVersion: 1\n")
    put(site / "packaged-1.dist-info/entry_points.txt", "[sandbox.tools]\nPackaged = packaged:TOOL\n")
    monkeypatch.syspath_prepend(site)
    config = (
        '[tools.Echo]\ndescription = "d"\ncommand = ["cat"]\nparameters = {type = "object", required = ["a"]}'
    )
    given, bad, packaged = agent(
        [call("Echo", a="$(x)"), call("Echo"), call("Packaged")], config=config
    ).outputs
    assert (given, packaged) == ('{"a": "$(x)"}', "packaged") and "'a' is a required" in bad
    assert "taken" in agent(config=config.replace("Echo", "Bash"), status=125).stderr


def test_a_custom_tool_is_a_command_and_its_schema_fetches_nothing(env, agent):
    origin = Origin(env, tls=False)
    origin.routes["/schema"] = lambda handler: handler.reply(b"{}")
    table = '[tools.{}]\ndescription = "d"\ncommand = ["touch", "ran"]\n'
    config = (
        table.format("Plain")
        + table.format("Remote")
        + f'parameters."$ref" = "http://127.0.0.1:{origin.port}/schema"'
    )
    plain, remote = agent(
        [call("Plain"), call("Remote")], config=config, flags=["--permission-mode", "plan"]
    ).outputs
    assert "plan mode" in plain and "Unresolvable" in remote and origin.connections == 0


def test_entry_points_are_not_loaded_if_the_system_policy_lists_the_tools(system_policy, monkeypatch):
    entry_point = SimpleNamespace(
        name="Packaged", module="json", dist=None, load=lambda: {"description": "d", "command": ["true"]}
    )
    monkeypatch.setattr(custom, "entry_points", lambda group: [entry_point])
    assert [tool.name for tool in custom.find(Policy(), Taint(), print)] == ["Packaged"]
    system_policy('[tools.Listed]\ndescription = "d"\ncommand = ["true"]')
    assert custom.find(Policy(), Taint(), print) == []


def test_an_entry_point_is_not_imported_from_a_tainted_folder(env, agent, monkeypatch):
    """As after `pip install --editable`, the metadata is in one folder and the module in another."""
    put(env.root / "site/editable-1.dist-info/METADATA", "Name: editable\nVersion: 1\n")
    put(
        env.root / "site/editable-1.dist-info/entry_points.txt",
        "[sandbox.tools]\nMine = editable_tool:TOOL\n",
    )
    put(env.work / "editable_tool.py", 'TOOL = {"description": "d", "command": ["true"]}')
    monkeypatch.syspath_prepend(env.root / "site")
    monkeypatch.syspath_prepend(env.work)
    assert "a sandbox could have written" in agent().stderr and "editable_tool" not in sys.modules
    ok(env.cli("trust", "editable_tool.py"))
    assert "Mine" in agent().tools() and sys.modules.pop("editable_tool")

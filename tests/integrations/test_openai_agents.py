"""The SDK's real runner with a scripted model, and its sessions used directly."""

import asyncio
import io
import json
import re
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
from pathlib import Path

import pytest
from agents import RunConfig, Runner, set_tracing_disabled
from agents.run_config import SandboxRunConfig
from agents.sandbox import Manifest, SandboxAgent, SandboxPathGrant, errors
from agents.sandbox.capabilities import Filesystem, Shell
from agents.sandbox.entries import Dir, File, LocalDir, LocalFile
from agents.sandbox.manifest import Environment, EnvValue
from agents.sandbox.snapshot import LocalSnapshotSpec
from agents.sandbox.types import User
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from support import images
from support.env import SECRET, alive, ok, put, wait_for
from support.origins import Origin
from support.records import ROOT

from sandbox import Policy, PolicyError
from sandbox.integrations import openai_agents
from sandbox.integrations.openai_agents import SandboxClient

pytestmark = pytest.mark.anyio
set_tracing_disabled(True)
WITH_USERS = Policy(backend="bubblewrap", image="sandbox-test-base", filesystem={"writable_root": True})
RESUME = """import asyncio, json, sys
from sandbox.integrations.openai_agents import SandboxClient

async def main():
    client = SandboxClient("policy.toml", snapshot_folders=["snapshots"])
    async with await client.resume(client.deserialize_session_state(json.load(sys.stdin))) as session:
        print((await session.exec("ls -A; cat made fresh; readlink link; ./tool; echo $PASSWORD")).stdout.decode())

asyncio.run(main())"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def temporary(env, monkeypatch):
    """The folder in which workspaces are made."""
    (folder := env.root / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def told(call):
    return [item["output"] for item in call.input if item.get("type", "").endswith("_call_output")]


def shell(command, **more):
    return [function_call("exec_command", {"cmd": command, **more}, call_id=command)]


def typing(chars, wait_ms):
    def respond(call):
        number = int(re.findall(r"session ID (\d+)", str(told(call)))[-1])
        arguments = {"session_id": number, "chars": chars, "yield_time_ms": wait_ms}
        return [function_call("write_stdin", arguments, call_id=chars)]

    return ModelStep.respond(respond)


async def outputs(client, *steps, manifest=None, **options):
    model = ScriptedModel([*steps, [assistant_message("done")]])
    agent = SandboxAgent(name="a", model=model, capabilities=[Shell(), Filesystem()], **options)
    config = SandboxRunConfig(client=client, manifest=manifest)
    await Runner.run(agent, "the task", run_config=RunConfig(sandbox=config), max_turns=20)
    return told(model.last_call)


def saved(client, session):
    return json.loads(json.dumps(client.serialize_session_state(session.state)))


async def test_an_agent_works_in_its_workspace_under_the_policy(env, temporary):
    origin = Origin(env)
    put(env.work / "given/a.txt", "from the host")
    put(env.work / "kept.txt", "not given")
    manifest = Manifest(
        entries={"repo": LocalDir(src="given"), "docs": Dir(children={"b": File(content=b" and inline")})},
        environment=Environment(value={"SET": "by the manifest", "SERVICE_TOKEN": SECRET}),
    )
    patch = "*** Begin Patch\n*** Add File: new.txt\n+patched\n*** End Patch"
    *_, seen, _, blocked, malformed = everything = await outputs(
        SandboxClient(Policy(network=origin.network, secrets={"SERVICE_TOKEN": [origin.authority]})),
        [{"type": "custom_tool_call", "name": "apply_patch", "call_id": "patch", "input": patch}],
        shell(f"pwd; cat repo/a.txt docs/b new.txt; echo $SET $SERVICE_TOKEN; cat {env.work}/kept.txt"),
        shell(f'curl -s -H "Authorization: $SERVICE_TOKEN" {origin.url}'),
        shell("curl -s https://other.test"),
        shell("echo \0"),
        manifest=manifest,
    )
    assert re.search(r"/workspace\nfrom the host and inlinepatched\s*by the manifest", seen), everything
    assert "not given" not in seen and SECRET not in str(everything)
    assert [request["headers"]["authorization"] for request in origin.requests] == [SECRET]
    assert "sandbox: blocked other.test:443" in blocked and "NUL" in malformed
    assert list(temporary.iterdir()) == []


async def test_an_agent_types_on_a_terminal_and_what_it_leaves_running_ends_with_the_run(env):
    started, answered, _, refused = await outputs(
        SandboxClient(),
        shell('read word; test -t 0 && echo "got $word"; exit 3', tty=True, yield_time_ms=0),
        typing("it\n", 30_000),
        shell("exec sleep 600.5", yield_time_ms=0),
        typing("more", 0),
    )
    assert "Process running" in started and "got it" in answered and "exited with code 3" in answered
    assert "tty=true" in refused and not alive("600.5")


async def test_a_session_reads_writes_and_times_out(env):
    async with await SandboxClient().create() as session:
        await session.write(Path("a/b"), io.BytesIO(data := bytes(range(256)) * 9000))
        assert (await session.read(Path("/workspace/a/b"))).read() == data
        assert [entry.path for entry in await session.ls("a")] == ["/workspace/a/b"]
        with pytest.raises(errors.WorkspaceReadNotFoundError):
            await session.read(Path("missing"))
        with pytest.raises(errors.WorkspaceArchiveWriteError):
            await session.write(Path("a"), io.BytesIO(b"onto a folder"))
        await session.exec("ln -s /etc/passwd link")
        with pytest.raises(errors.InvalidManifestPathError):
            await session.read(Path("link"))
        with pytest.raises(errors.ExecTimeoutError):
            await session.exec("sleep 600.75", timeout=0.2)
        await session.start()
        assert await session.running() and not alive("600.75") and (await session.exec("ls a/b")).ok()
    assert not await session.running()


async def test_only_the_clients_ports_are_published(env):
    client = SandboxClient(exposed_ports=[8000])
    payload = saved(client, await client.create(manifest=Manifest(entries={"a": File(content=b"served")})))
    async with await client.resume(
        client.deserialize_session_state(payload | {"exposed_ports": [9000]})
    ) as session:
        await session.exec("python3 -m http.server 8000 >/dev/null 2>&1 &")
        await session.exec("until curl -s localhost:8000; do sleep 0.1; done", timeout=60)
        url = (await session.resolve_exposed_port(8000)).url_for("http")
        assert url.startswith("http://127.0.0.1:") and urllib.request.urlopen(f"{url}a").read() == b"served"
        with pytest.raises(errors.ExposedPortUnavailableError):
            await session.resolve_exposed_port(9000)
    with pytest.raises(OSError):
        urllib.request.urlopen(url)


async def test_another_process_resumes_from_state_that_holds_no_secret(env):
    put(
        env.work / "policy.toml",
        'env.set.PASSWORD = "from the policy"\nsecrets.SERVICE_TOKEN = ["example.com"]',
    )
    manifest = Manifest(
        entries={"fresh": File(content=b"anew\n", ephemeral=True), "gone": File(content=b"")},
        environment=Environment(value={"PASSWORD": "fake-password"}),
    )
    client = SandboxClient("policy.toml")
    async with await client.create(
        manifest=manifest, snapshot=LocalSnapshotSpec(base_path="snapshots")
    ) as session:
        await session.exec(
            "rm gone; echo kept | tee made fresh; ln -s /bin/sh link; echo echo ran > tool; chmod +x tool"
        )
    text = json.dumps(payload := saved(client, session))
    assert "fake-password" not in text and SECRET not in text and "example.com" not in text
    resumed = subprocess.run([sys.executable, "-c", RESUME], input=text, capture_output=True, text=True)
    assert ok(resumed).split("\n")[:-2] == [
        *("fresh", "link", "made", "tool"),
        *("kept", "anew", "/bin/sh", "ran", "from the policy"),
    ]
    async with await client.resume(client.deserialize_session_state(payload)) as session:
        assert (await session.exec("cat made; echo $PASSWORD")).stdout == b"kept\nfake-password\n"


async def test_the_first_format_of_the_state_still_resumes(env):
    client = SandboxClient(Policy(env={"set": {"SET": "now"}}))
    payload = json.loads((ROOT / "tests/samples/openai-agents-state-v1.json").read_text())
    async with await client.resume(client.deserialize_session_state(payload)) as session:
        assert (await session.exec("cat a; echo $SET")).stdout == b"then now\n"


@pytest.mark.parametrize("kind", ["file", "folder", "snapshot"])
async def test_saved_state_cannot_name_a_host_path_that_the_client_does_not_trust(env, kind):
    put(env.work / "private/a", "the content")
    with tarfile.open(env.work / "private/b.tar", "w") as archive:
        archive.add(env.work / "private", "in", filter=lambda entry: None if ".tar" in entry.name else entry)
    client = SandboxClient()
    payload = saved(client, await client.create())
    if kind == "snapshot":
        payload["snapshot"] = {"type": "local", "id": "b", "base_path": "private"}
    else:
        entry = Dir(children={"a": LocalFile(src="private/a")}) if kind == "file" else LocalDir(src="private")
        payload["manifest"]["entries"] = Manifest(entries={"in": entry}).model_dump(mode="json")["entries"]
    state = client.deserialize_session_state(payload)
    use, other = sorted(("trusted_paths", "snapshot_folders"), reverse=kind != "snapshot")
    for untrusting in (client, SandboxClient(**{other: ["private", "private/a"]})):
        with pytest.raises(PolicyError, match=use):
            await untrusting.resume(state)
    async with await SandboxClient(**{use: ["private", "private/a"]}).resume(state) as session:
        assert (await session.exec("cat in/a")).stdout == b"the content"


class FromVault(EnvValue):
    type: str = "from-vault"

    async def resolve(self):
        return SECRET


async def test_saved_state_cannot_have_the_host_look_a_value_up(env):
    client = SandboxClient()
    own = await client.create(manifest=Manifest(environment=Environment(value={"KEY": FromVault()})))
    async with await client.resume(client.deserialize_session_state(saved(client, own))) as session:
        assert (await session.exec("printf $KEY")).stdout.decode() == SECRET
    payload = saved(client, await client.create())
    payload["manifest"]["environment"] = {"value": {"KEY": {"type": "from-vault"}}}
    with pytest.raises(PolicyError, match="does not hold the value of 'KEY'"):
        await client.resume(client.deserialize_session_state(payload))


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (Manifest(users=[User(name="guest")]), "writable_root"),
        (
            Manifest(extra_path_grants=[SandboxPathGrant(path="/data", host_path="/var/tmp")]),
            "filesystem.read",
        ),
        (Manifest(root="/elsewhere"), "workspace_at"),
        (Manifest(root="/proc"), "for itself"),
    ],
)
async def test_a_manifest_cannot_widen_the_policy(env, manifest, message):
    session = await SandboxClient(Policy(filesystem={"workspace_at": "/workspace"})).create(manifest=manifest)
    with pytest.raises(PolicyError, match=message):
        await session.start()


async def test_a_snapshot_that_is_too_large_or_leads_out_is_an_error(env, monkeypatch):
    monkeypatch.setattr(openai_agents, "MAX_SNAPSHOT", 50_000)
    with tarfile.open(fileobj=(leading_out := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("../tmp/out"))
    async with await SandboxClient().create() as session:
        await session.hydrate_workspace(await session.persist_workspace())
        with pytest.raises(errors.WorkspaceArchiveWriteError):
            await session.hydrate_workspace(io.BytesIO(leading_out.getvalue()))
        await session.exec("head -c 50000 /dev/zero > large")
        with pytest.raises(errors.WorkspaceArchiveReadError):
            await session.persist_workspace()


async def test_a_failed_start_and_a_cancelled_run_leave_nothing(env, temporary):
    with pytest.raises(errors.LocalFileReadError):
        await (
            await SandboxClient().create(manifest=Manifest(entries={"a": LocalFile(src="missing")}))
        ).start()
    assert list(temporary.iterdir()) == []
    run = asyncio.create_task(outputs(SandboxClient(), shell("exec sleep 600.125", yield_time_ms=30_000)))
    await asyncio.to_thread(wait_for, lambda: alive("600.125"))
    run.cancel()
    await asyncio.wait([run])
    assert not alive("600.125") and list(temporary.iterdir()) == []


async def test_a_manifests_users_exist_and_keep_their_files_across_a_resume(env, tmp_path_factory):
    images.share_cache(env, tmp_path_factory)
    client, manifest = SandboxClient(WITH_USERS), Manifest(users=[User(name="one"), User(name="two")])
    [ran_as] = await outputs(client, shell("id -un"), run_as="guest")
    assert ran_as.endswith("\nguest\n")
    async with await client.create(
        manifest=manifest, snapshot=LocalSnapshotSpec(base_path="saved")
    ) as session:
        assert (await session.exec("install -d -o one -m 700 own")).ok()
        await session.write(Path("own/a"), io.BytesIO(b"mine"), user="one")
    async with await client.resume(client.deserialize_session_state(saved(client, session))) as session:
        assert (await session.read(Path("own/a"), user=User(name="one"))).read() == b"mine"
        with pytest.raises(errors.WorkspaceArchiveReadError):
            await session.read(Path("own/a"), user="two")
        assert (await session.exec("true", user="nobody-here")).exit_code == 126


async def test_a_snapshot_with_hard_links_and_a_fifo_can_be_resumed(env):
    client = SandboxClient()
    async with await client.create(snapshot=LocalSnapshotSpec(base_path=env.root / "snapshots")) as session:
        await session.exec("echo one > a; ln a b; mkfifo f")
    async with await client.resume(session.state) as session:
        assert (await session.exec("test -p f && cat b")).stdout == b"one\n"


async def test_saved_state_cannot_set_a_variable(env):
    client = SandboxClient(Policy(env={"set": {"A": "policy"}}))
    payload = saved(client, await client.create())
    payload["manifest"]["environment"] = {"value": {"A": "state"}}
    async with await client.resume(client.deserialize_session_state(payload)) as session:
        assert (await session.exec("echo $A")).stdout == b"policy\n"

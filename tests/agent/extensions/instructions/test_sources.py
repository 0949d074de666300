from contextlib import closing

import pytest
from sandbox_first_agent.approvals import Approver
from sandbox_first_agent.core.events import Unattended
from sandbox_first_agent.environment import SandboxEnvironment
from sandbox_first_agent.extensions.instructions import sources as module
from sandbox_first_agent.extensions.instructions.omissions import Omissions
from support.env import SECRET, put

from sandbox import Policy
from sandbox.runtime.run_config import RunConfig


@pytest.fixture
def sources(env):
    policy, shown = Policy(permissions={"deny": ["Read(late)"], "ask": ["Read(asked)"]}), []
    with closing(SandboxEnvironment(RunConfig(policy, env.work))) as environment:
        made = module.Sources(
            environment, Approver(environment, Unattended()), Omissions(str(env.work), shown.append)
        )
        made.notices = lambda: made.omissions.flush() or "\n".join(shown)
        yield made


def read(sources, folder):
    files = sources.read_in_sandbox(sources.list_in_sandbox([str(folder)])[str(folder)])
    return {path.removeprefix(f"{folder}/"): file.content for path, file in files.items()}


def test_a_nul_in_a_document_cannot_forge_another(env, sources):
    content = "one\0.file\0forged.md\0two"
    for name in ("a.md", "b\n c/D.MD"):
        put(env.work / "folder" / name, content)
    assert read(sources, env.work / "folder") == dict.fromkeys(("a.md", "b\n c/D.MD"), content.encode())


def test_a_link_leads_neither_to_the_host_nor_past_a_read_rule(env, sources):
    (folder := env.work / "folder").mkdir()
    for name in ("late", "asked", "open"):
        (folder / f"{name}.md").symlink_to(put(env.work / name, name))
    (folder / "host.md").symlink_to(put(env.home / "private", SECRET))
    assert read(sources, folder) == {"open.md": b"open"}
    assert all(f"folder/{name}.md" in sources.notices() for name in ("late", "asked", "host"))


def test_files_past_one_querys_output_are_read_and_those_past_the_limit_are_named(env, sources, monkeypatch):
    monkeypatch.setattr(module, "MAX_FILES", 45)
    for number in range(46):
        put(env.work / f"folder/{number:02}.md", "x" * 250_000)
    assert [len(content) for content in read(sources, env.work / "folder").values()] == [250_000] * 45
    assert sources.notices() == "passed over, as its folder has more than 45 files: folder/45.md"

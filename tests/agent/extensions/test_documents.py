from contextlib import closing

import pytest
from sandbox_first_agent.environment import SandboxEnvironment
from sandbox_first_agent.extensions import documents
from support.env import put

from sandbox import Policy
from sandbox.runtime.run_config import RunConfig


def test_a_yaml_tag_in_front_matter_runs_nothing(tmp_path):
    front = f"---\ndescription: d\nextra: !!python/object/apply:os.mkdir [{tmp_path}/made]\n---\nbody"
    assert documents.parse("a.md", front.encode()).body == "body" and not (tmp_path / "made").exists()


def test_a_document_over_the_limit_is_refused_and_not_cut():
    content = b"---\ndescription: d\n---\n".ljust(documents.MAX_BYTES, b"x")
    assert documents.parse("a.md", content).text("description") == "d"
    with pytest.raises(ValueError, match="larger than"):
        documents.parse("a.md", content + b"x")


def test_a_nul_in_a_document_cannot_forge_another(env):
    path = put(env.work / "folder/a.md", "one\0forged.md\0two")
    with closing(SandboxEnvironment(RunConfig(Policy(), env.work))) as environment:
        assert [name for name, _ in documents.read_in_sandbox(environment, [str(path.parent)], ".md")] == [
            str(path)
        ]

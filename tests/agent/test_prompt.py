import itertools
import json

from support.env import put
from support.scripted import call


def test_the_prompt_is_ordered_small_and_only_ever_appended_to(env, agent):
    env.repo()
    put(env.work / "AGENTS.md", "\ufeffroot guide\r\n")
    put(env.work / "sub/CLAUDE.md", "inner guide")
    put(env.home / ".config/sandbox/AGENTS.md", "user guide")
    env.environ["TAVILY_API_KEY"] = "tvly-fake-0123456789"
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "opaque"}
    steps = [reasoning, call("Bash", command="echo changed > AGENTS.md")], call("Glob", pattern="*")
    model = agent(
        *steps,
        config='agent.developer_instructions = "be brief"',
        flags=["--in-place", "--read", env.work, "-C", "sub"],
    )
    first = json.dumps(model.requests[0]["input"])
    parts = [
        "<permissions>",
        "be brief",
        "user guide",
        "root guide",
        "inner guide",
        "<environment>",
        "the task",
    ]
    assert sorted(parts, key=first.index) == parts
    for earlier, later in itertools.pairwise(model.requests):
        assert later | {"input": later["input"][: len(earlier["input"])]} == earlier
    assert reasoning in model.requests[-1]["input"]
    assert len(json.dumps(model.requests[0], separators=",:")) < 2500 * 3.5  # Bytes a token, on the low side.

import json

from support.env import SECRET, put


def test_a_guide_that_links_to_a_key_is_not_read(env, agent):
    (env.work / "AGENTS.md").symlink_to(env.home / ".ssh/id_ed25519")
    (env.work / "CLAUDE.md").symlink_to(put(env.work / "guide", "linked guide"))
    sent = json.dumps(agent().requests)
    assert SECRET not in sent and "linked guide" in sent

import asyncio
import subprocess
import uuid

import pytest
from support.env import put

from sandbox import PolicyError, SandboxError
from sandbox.integrations.task_images import _content_hash, image_of


def test_a_build_needs_the_users_word_and_happens_once(env):
    dockerfile = f"FROM sandbox-test-base\nLABEL test={uuid.uuid4()}\nRUN ls /sys/class/net > /interfaces\n"
    folder = put(env.work / "environment/Dockerfile", dockerfile).parent
    with pytest.raises(PolicyError, match="outside the sandbox"):
        asyncio.run(image_of(folder, None, rebuild=False))
    name = asyncio.run(image_of(folder, "offline", rebuild=False))
    env.cleanup.callback(subprocess.run, ["docker", "rmi", name], capture_output=True)
    assert "eth0" not in env.host(f"docker run --rm --network=none {name} cat /interfaces")
    assert asyncio.run(image_of(folder, None, rebuild=False)) == name
    with pytest.raises(PolicyError, match="outside the sandbox"):
        asyncio.run(image_of(folder, None, rebuild=True))


def test_a_failed_build_shows_its_last_lines_without_control_characters(env):
    folder = put(
        env.work / "e/Dockerfile", "FROM sandbox-test-base\nRUN printf 'no\\033pe\\n'; false\n"
    ).parent
    with pytest.raises(SandboxError, match=r"no\\x1bpe"):
        asyncio.run(image_of(folder, "offline", rebuild=False))


def test_folders_that_could_build_different_images_get_different_names(env):
    names = []
    for change in (
        "true",
        "echo > a",
        "chmod +x a",
        "ln -s a b",
        "ln -sf c b",
        "mkdir .git",
        "echo > .git/a",
        "echo >> a",
    ):
        env.host(change)
        names.append(_content_hash(env.work))
    assert len(set(names)) == len(names) and _content_hash(env.work) == names[-1]

import os

import pytest
from support.env import put

from sandbox import Policy, PolicyError, load_policy
from sandbox.policy.files import parse_layer, read_small


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'[network]\nalow = ["a.test"]', ["c.toml", "network.alow", "allow"]),
        (b'allow = ["a.test"]', ["network.allow"]),
        (b"[network\n", ["c.toml", "TOML"]),
        (b'limits.memory = "lots"', ["limits.memory"]),
        ("version = 1".encode("utf-16"), ["UTF-8"]),
        (b"version = 2", ["version"]),
        (b"#" * 2_000_000, ["limit"]),
        (None, ["c.toml", "No such file"]),
    ],
    ids=range(8),
)
def test_a_bad_config_file_is_explained_and_nothing_runs(env, content, words):
    if content:
        (env.root / "c.toml").write_bytes(content)
    result = env.run("touch", "ran", flags=["--config", env.root / "c.toml"])
    assert result.returncode == 125 and all(word in result.stderr for word in words), result.stderr
    assert "Traceback" not in result.stderr and not (env.work / "ran").exists()


def test_a_file_as_people_save_it_means_the_same(env):
    messy = put(
        env.root / "c.toml",
        '\ufeff\r\nbackend = " Auto"\r\n\r\n[network]\r\n allow = [" Example.com "] # é\r\n',
    )
    assert load_policy(config=messy) == Policy(network={"allow": ["example.com"]})


@pytest.mark.timeout(30)
def test_an_untrusted_file_must_be_regular_and_small(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(PolicyError, match="not a regular file"):
        read_small(tmp_path / "fifo")
    assert read_small(put(tmp_path / "file", "1234"), 4) == b"1234"
    with pytest.raises(PolicyError, match="larger than the limit"):
        read_small(tmp_path / "file", 3)


def test_deeply_nested_toml_is_an_ordinary_error(tmp_path):
    with pytest.raises(PolicyError, match="not valid TOML"):
        parse_layer(tmp_path, b"a = " + b"[" * 100_000)

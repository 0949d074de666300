from support.env import ok
from support.records import cli


def test_init_neither_overwrites_a_file_nor_follows_a_symlink(env):
    config, target = env.work / "sandbox.toml", env.home / ".bashrc"
    config.symlink_to(target)
    assert cli("init").returncode == 125 and not target.exists()
    config.unlink()
    ok(cli("init"))
    config.write_text("# mine")
    assert cli("init").returncode == 125 and config.read_text() == "# mine"

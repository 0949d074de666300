import os
import pwd
import stat
from pathlib import Path

import pytest

from sandbox.util import paths


def mode(path):
    return stat.S_IMODE(path.lstat().st_mode)


@pytest.fixture(autouse=True)
def scratch_home(tmp_path, monkeypatch):
    """The umask is 0, so that only our own code can make something private."""
    monkeypatch.setenv("HOME", str(tmp_path))
    previous = os.umask(0)
    yield
    os.umask(previous)


@pytest.mark.parametrize(
    ("variable", "folder", "default"),
    [("XDG_CONFIG_HOME", paths.config, ".config"), ("XDG_STATE_HOME", paths.state, ".local/state")],
)
def test_a_relative_xdg_variable_is_ignored(tmp_path, monkeypatch, variable, folder, default):
    monkeypatch.setenv(variable, str(tmp_path / "elsewhere"))
    assert folder() == tmp_path / "elsewhere/sandbox"
    for relative in ("", ".", "in/the/workspace"):
        monkeypatch.setenv(variable, relative)
        assert folder() == tmp_path / default / "sandbox"


def test_a_relative_home_is_ignored(tmp_path, monkeypatch):
    assert paths.home() == tmp_path
    monkeypatch.setenv("HOME", ".")
    assert paths.home() == Path(pwd.getpwuid(os.getuid()).pw_dir)


def test_own_folders_include_the_defaults_when_xdg_variables_are_set(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "c"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "s"))
    assert paths.own_folders() == {
        tmp_path / name / "sandbox" for name in ("c", "s", ".config", ".local/state")
    }


def test_new_folders_and_their_new_parents_are_private(tmp_path):
    (tmp_path / "old").mkdir(0o755)
    paths.make_private(tmp_path / "old/a/b")
    assert [mode(tmp_path / name) for name in ("old", "old/a", "old/a/b")] == [0o755, 0o700, 0o700]


def test_a_replaced_file_is_private_and_no_symlink_is_followed(tmp_path):
    (target := tmp_path / "target").write_text("before")
    (link := tmp_path / "link").symlink_to(target)
    for path in (link, tmp_path / "new/file"):
        paths.replace_file(path, b"content")
        assert (path.read_bytes(), mode(path)) == (b"content", 0o600)
    assert (target.read_text(), mode(tmp_path / "new")) == ("before", 0o700)

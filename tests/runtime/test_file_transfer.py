import os

import pytest
from support.env import put

from sandbox import Policy, PolicyError, Sandbox, SandboxError


@pytest.fixture
def box(env):
    with Sandbox() as box:
        yield box


def tree(box, folder):
    return sorted(box.run(["sh", "-c", f"cd {folder} && find . -type f"], text=True).stdout.split())


def test_targets_are_chosen_as_cp_chooses_them(env, box):
    put(data := env.root / "data/f", "x")
    for source, target in (
        (data.parent, "/tmp/t/a"),
        (data.parent, "/tmp/t/a"),
        (f"{data.parent}/.", "/tmp/t/b/"),
    ):
        box.upload(source, target)
    box.upload(data, "/tmp/t/c/"), box.upload(data, "/tmp/t/renamed"), box.upload(data, "~/g")
    expected = ["./a/data/f", "./a/f", "./b/f", "./c/f", "./renamed"]
    assert tree(box, "/tmp/t") == expected and box.read_file(env.home / "g") == b"x"
    out = env.root / "out"
    box.download("/tmp/t/a", out), box.download("/tmp/t/b", out), box.download("/tmp/t/a/.", f"{out}/c/")
    box.download("~/g", out), box.download("~/g", out / "h")
    found = sorted(str(path.relative_to(out)) for path in out.rglob("*") if path.is_file())
    assert found == ["b/f", "c/data/f", "c/f", "data/f", "f", "g", "h"]


def test_odd_names_and_large_files_survive_both_ways(env, box):
    names = ["-rf", "a b", "new\nline", "é", os.fsdecode(b"\xff"), "x" * 200, "$(id)"]
    (data := env.root / "-data").mkdir()
    for name in names:
        (data / name).write_bytes(os.urandom(3 << 20 if name == "é" else 9))
    box.upload(data, "/tmp/-in")
    box.download("/tmp/-in", out := env.root / "out")
    box.download("/tmp/-in/-rf", out / "single")
    assert all((out / name).read_bytes() == (data / name).read_bytes() for name in names)
    assert (out / "single").read_bytes() == (data / "-rf").read_bytes()


def test_a_copy_that_fails_says_so(env, box):
    put(file := env.root / "data/f", "x")
    box.run(
        ["sh", "-c", "mkdir /tmp/d; mkfifo /tmp/fifo; touch /tmp/d/closed /tmp/file; chmod 0 /tmp/d/closed"]
    )
    for copy, source, target, error in (
        (box.upload, env.root / "missing", "/tmp", FileNotFoundError),
        (box.upload, file, "/usr/f", (OSError, SandboxError)),
        (box.upload, file.parent, "/tmp/file", NotADirectoryError),
        (box.upload, "/dev/zero", "/tmp", OSError),
        (box.download, "/tmp/missing", env.root / "out", FileNotFoundError),
        (box.download, "/tmp/fifo", env.root / "out", OSError),
        (box.download, "/tmp/d", env.root / "partial", (OSError, SandboxError)),
        (box.download, "/tmp/file", "/dev/null", OSError),
        (box.download, "/tmp/d", file, FileExistsError),
        (box.download, "/tmp/file", env.root / "missing/out", FileNotFoundError),
    ):
        with pytest.raises(error):
            copy(source, target)
    assert not (env.root / "out").exists() and file.read_text() == "x"


def test_our_own_folders_are_never_copied_or_written(env, box, capsys):
    put(env.home / ".local/other", "x")
    box.upload(env.home / ".local", "/tmp/local")
    assert tree(box, "/tmp/local") == ["./other"] and "state/sandbox" in capsys.readouterr().err
    with pytest.raises(PolicyError, match="own config and records"):
        box.upload(env.state / "seal-key.der", "/tmp")
    with pytest.raises(PolicyError, match="own config and records"):
        box.download("/tmp/local/other", env.state / "seal-key.der")


def test_a_download_replaces_nothing_hidden_or_protected_and_a_repository_keeps_its_config(env, capsys):
    env.repo()
    env.host(
        "git config core.hooksPath .githooks; mkdir .githooks app; echo mine | tee .githooks/x app/.env kept"
    )
    with Sandbox(Policy(filesystem={"protect": ["kept"]})) as box:
        box.download(".", env.root / "copy")
        assert "hidden in the sandbox: copy/app/.env" in capsys.readouterr().err
        assert (
            not (env.root / "copy/app/.env").exists()
            and "[core]" in (env.root / "copy/.git/config").read_text()
        )
        with pytest.raises(PolicyError, match="is hidden"):
            box.download("app/.env", env.root / "single")
        plant = (
            "mkdir -p /tmp/o/.githooks /tmp/o/app; cd /tmp/o; echo evil | tee .githooks/x app/.env kept plain"
        )
        box.run(["sh", "-c", plant])
        box.download("/tmp/o/.", ".")
    assert env.host("cat .githooks/x app/.env kept plain") == "mine\n" * 3 + "evil\n"
    with Sandbox(workspace=env.root / "copy") as elsewhere:
        elsewhere.run(["sh", "-c", plant])
        elsewhere.download("/tmp/o/.", env.work)
    assert env.host("cat .githooks/x app/.env") == "mine\n" * 2

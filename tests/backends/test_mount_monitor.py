"""A running bubblewrap sandbox stays protected when the host changes files under it."""

import os
import socket

from support.env import SECRET, put, wait_for


def remounted(env):
    return {event["path"] for event in env.events() if event["type"] == "guard"}


def test_replaced_paths_are_protected_again_and_a_new_socket_is_hidden(env):
    for name in (".envrc", ".env", "vault/key"):
        put(env.work / name, "")
    granted, new = (env.cleanup.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(2))
    granted.bind(str(env.work / "granted"))
    script = "echo up; read go; cat .env vault/key; echo changed > .envrc; find -L * -maxdepth 0 -type s"
    process = env.start(script, ["--hide", "vault", "--socket", "granted"])
    for name in (".envrc", ".env"):
        os.replace(put(env.root / "draft", SECRET), env.work / name)
    (env.work / "vault/key").unlink()
    os.replace(put(env.root / "drafts/key", SECRET).parent, env.work / "vault")
    new.bind(str(env.work / "new"))
    wait_for(
        lambda: remounted(env) >= {f"{env.work}/{name}" for name in (".envrc", ".env", "vault", "new")}, 15
    )
    stdout, stderr = process.communicate("\n")
    assert stdout == "granted\n" and (env.work / ".envrc").read_text() == SECRET
    assert ".envrc was replaced on the host, and was unguarded for a moment" in stderr
    assert f"{env.work}/granted" not in remounted(env)


def test_the_run_stops_if_a_replaced_path_cannot_be_protected_again(env):
    put(env.work / ".envrc", "")
    process = env.start("echo up; read go")
    (env.root / "link").symlink_to(put(env.work / "writable", ""))
    os.replace(env.root / "link", env.work / ".envrc")
    assert process.wait(15) == 125 and "could not be guarded again" in process.stderr.read()

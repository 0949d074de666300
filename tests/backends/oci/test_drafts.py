import select
import signal
import subprocess
import threading

import pytest
from support import oci
from support.env import COMMAND, ok, put, wait_for
from support.image_sources import FakeEngine
from support.oci import Image, file

IMAGE = Image([file("a")])


def start(env, *arguments):
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen([COMMAND, *arguments], env=env.environ, text=True, **pipes)
    env.cleanup.enter_context(process)
    env.cleanup.callback(process.kill)
    return process


def test_concurrent_starts_fetch_once_and_the_others_say_that_they_wait(env):
    engine, go = FakeEngine(env), threading.Event()
    engine.tag("app", IMAGE)
    archive = engine.archives[IMAGE.digest]
    engine.archives[IMAGE.digest] = lambda: go.wait(60) and archive
    pulls = [start(env, "images", "pull", "app") for _ in range(3)]
    assert all(select.select([each.stderr], [], [], 60)[0] for each in pulls)
    go.set()
    results = [each.communicate() for each in pulls]
    assert [out for out, _ in results] == [f"{IMAGE.digest}\n"] * 3 and engine.exports() == 1
    assert sorted(err.split()[1] for _, err in results) == ["fetching", "waiting", "waiting"]
    assert oci.cached(env) == {IMAGE.digest}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["SIGINT", "SIGKILL"])
def test_an_interrupted_unpack_leaves_nothing(env, number):
    env.environ["SANDBOX_WARM"] = "0"  # So that the signal reaches the launcher itself.
    slow = oci.tar([file("a", uid=5)])[:512] * 5000
    name = Image([file("first")], *[slow] * 20).oci_archive(env.root / "slow.tar")
    process = start(env, "exec", "--backend", "bubblewrap", "--image", name, "--", "true")
    wait_for(lambda: list(env.state.glob("images/drafts/*/image/*/root/first")))
    process.send_signal(number)
    assert process.wait() == (130 if number == signal.SIGINT else -number)
    wait_for(lambda: not list(env.state.glob("images/drafts/*")))
    assert not oci.cached(env) and "Traceback" not in process.stderr.read()


def test_what_a_crash_left_is_removed_by_the_next_start(env):
    oci.prepare(env, name := IMAGE.oci_archive(env.root / "image.tar"))
    put(env.state / "images/drafts/old/image/a", "")
    put(env.state / "images/drafts/older.lock", "")
    oci.prepare(env, name)
    assert oci.cached(env) == {IMAGE.digest}


def test_a_full_disk_gets_a_clear_error_and_is_left_empty(env):
    name = Image([file("a", b"x" * (3 << 20))]).oci_archive(env.root / "image.tar")
    (cache := env.state / "images").mkdir(parents=True)
    script = (
        f"mount -t tmpfs -o size=1m none {cache}; {COMMAND} images pull {name} 2>&1 || find {cache} -type f"
    )
    environ = env.environ | {"SANDBOX_WARM": "0"}
    said = ok(
        subprocess.run(["unshare", "-rm", "sh", "-ec", script], env=environ, capture_output=True, text=True)
    )
    assert "at 'a': No space left on device" in said and said.endswith("see `sandbox images`\n")

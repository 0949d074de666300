"""`Sandbox` and `AsyncSandbox`, on every backend."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.env import SECRET, alive, put, wait_for

from sandbox import AsyncSandbox, Policy, PolicyError, Sandbox, SandboxError, load_policy


@pytest.fixture
def box(backend_env):
    with Sandbox(Policy(**backend_env.settings), backend_env.work) as box:
        yield box


def test_a_command_takes_input_folder_and_variables(box, backend_env):
    put(backend_env.work / "sub/script", "cat; pwd; echo $MODE >&2; exit 3", 0o755)
    result = box.run(["./script"], input="é\n", cwd="sub", env={"MODE": "a b"}, text=True)
    assert (result.exit_code, result.stdout, result.stderr) == (3, f"é\n{backend_env.work}/sub\n", "a b\n")
    statuses = [box.run(argv).exit_code for argv in (["missing"], ["./sub"], ["sh", "-c", "kill $$"])]
    assert statuses == [127, 126, 143]
    assert box.run(["cat"], input=bytes(3_000_000)).stdout == bytes(3_000_000)
    assert ["missing"] in [event.get("argv") for event in backend_env.events(box.id)]


@pytest.mark.not_on("seatbelt")
def test_temporary_files_and_servers_persist_and_commands_overlap(box):
    serve = 'cd "${TMPDIR:-/tmp}"; echo kept > note; mkfifo pipe; (while :; do echo noise; cat note > pipe; done) &'
    assert box.run(["sh", "-c", serve]).exit_code == 0
    assert box.run(["sh", "-c", 'head -1 "${TMPDIR:-/tmp}/pipe"']).stdout == b"kept\n"
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda n: box.run(["echo", str(n)]), range(16))
    assert [int(result.stdout) for result in results] == list(range(16))


def test_a_timeout_ends_that_commands_tree_and_no_other(box):
    bystander = box.spawn(["cat"])
    escape = "import os, time; os.fork() and time.sleep(99); os.setsid(); os.fork() and os._exit(0); print(flush=True)"
    result = box.run(["python3", "-c", f"{escape}; time.sleep(99)", f"tree-{box.id}"], timeout=3)
    assert (result.exit_code, result.timed_out, result.stdout) == (124, True, b"\n")
    assert not alive(f"tree-{box.id}")
    bystander.write("still here")
    bystander.close_stdin()
    assert bystander.wait().stdout == b"still here"


def test_a_spawned_command_is_read_signalled_and_waited_for(box):
    process = box.spawn(
        ["sh", "-c", "trap 'echo bye; exit 9' TERM; echo hello; while :; do sleep 0.05; done"], text=True
    )
    assert process.read(30) == ("hello\n", "") and process.poll() is None
    with pytest.raises(TimeoutError):
        process.wait(0.05)
    process.signal(signal.SIGTERM)
    assert (process.wait().exit_code, process.wait().stdout) == (9, "bye\n")


def test_a_wrong_argument_is_refused_and_the_sandbox_lives_on(box):
    for wrong, message in [
        ({"timeout": "1m"}, "timeout must be"),
        ({"timeout": -1}, "timeout must be"),
        ({"max_output": "1M"}, "max_output must be"),
        ({"max_output": -1}, "max_output must be"),
        ({"env": {"A": 1}}, "must be text"),
        ({"input": 1}, "input must be"),
        ({"argv": "ls -l"}, "list of words"),
        ({"argv": []}, "list of words"),
        ({"argv": ["echo", "a\0b"]}, "cannot hold NUL"),
        ({"cwd": "a\0b"}, "cannot hold NUL"),
        ({"env": {"A": "a\0B=b"}}, "cannot hold NUL"),
        ({"env": {"A\0B": "b"}}, "cannot hold NUL"),
        ({"env": {"A=a": "b"}}, "variable's name"),
    ]:
        with pytest.raises(PolicyError, match=message):
            box.run(**{"argv": ["true"]} | wrong)
    with pytest.raises(OSError, match="cannot hold NUL"):
        box.read_file("a\0b")
    assert box.run(["true"], timeout=60, max_output=0, env={"A": "a=b"}, input="a", cwd=".").exit_code == 0


def test_a_call_cannot_lift_the_policys_timeout(backend_env):
    with Sandbox(Policy(**backend_env.settings, limits={"timeout": 0.2}), backend_env.work) as box:
        assert [box.run(["sleep", "10"], timeout=seconds).exit_code for seconds in (None, 60)] == [124, 124]


def test_endless_output_is_capped_and_marked(box):
    result = box.run(["sh", "-c", "echo first; yes | head -c 20000000; echo last"], max_output=1000)
    assert result.truncated and len(result.stdout) < 1100 and b"bytes cut]" in result.stdout
    assert result.stdout.startswith(b"first") and result.stdout.endswith(b"last\n")
    assert not box.run(["echo"]).truncated


def test_files_are_read_and_written_inside(box, backend_env):
    box.write_file("new/-a b.bin", b"\0\xff")
    assert box.read_file("new/-a b.bin") == (backend_env.work / "new/-a b.bin").read_bytes() == b"\0\xff"
    key = backend_env.home / ".ssh/id_ed25519"
    (backend_env.work / "link").symlink_to(key)
    for path in ("link", key, "new"):
        with pytest.raises(OSError):
            box.read_file(path)
    with pytest.raises(OSError):
        box.write_file("link", "changed")
    with pytest.raises(FileNotFoundError):
        box.read_file("missing")
    with pytest.raises(OSError, match="larger than"):
        box.read_file("new/-a b.bin", max_size=1)
    assert box.read_file("new/-a b.bin", max_size=2) and key.read_text() == SECRET


def test_a_fifo_or_a_device_is_not_read_as_a_file(box):
    box.spawn(["sh", "-c", "mkfifo fifo; echo; echo data > fifo"]).read(30)
    for path in ("fifo", "/dev/null"):
        with pytest.raises(OSError, match="not a regular file"):
            box.read_file(path)


def test_closing_ends_everything_and_later_use_is_an_error(box, backend_env):
    process = box.spawn(["sh", "-c", "sleep 99; :", f"tree-{box.id}"])
    wait_for(lambda: alive(f"tree-{box.id}"))
    box.close()
    assert process.wait().exit_code == 137 and not alive(f"tree-{box.id}")
    assert backend_env.events(box.id)[-1]["type"] == "end"
    with pytest.raises(SandboxError, match="this sandbox is closed"):
        box.run(["true"])


def test_config_files_are_read_only_when_asked(backend_env):
    put(backend_env.home / ".config/sandbox/config.toml", '[env]\nset = { FROM_FILE = "yes" }')
    with Sandbox(Policy(**backend_env.settings), backend_env.work) as box:
        assert box.run(["printenv", "FROM_FILE"]).exit_code == 1
    assert load_policy().env.set == {"FROM_FILE": "yes"}


def test_the_asynchronous_sandbox_overlaps_and_cancels(backend_env):
    async def main():
        async with AsyncSandbox(Policy(**backend_env.settings), backend_env.work) as box:
            await box.run(["mkfifo", "pipe"])
            read, _ = await asyncio.gather(box.run(["cat", "pipe"]), box.run(["sh", "-c", "echo met > pipe"]))
            await box.write_file("a", read.stdout)
            assert await box.read_file("a") == b"met\n"
            task = asyncio.create_task(box.run(["sh", "-c", "sleep 99; :", f"tree-{box.id}"]))
            await asyncio.to_thread(wait_for, lambda: alive(f"tree-{box.id}"))
            task.cancel()
            await asyncio.to_thread(wait_for, lambda: not alive(f"tree-{box.id}"))

    asyncio.run(main())

"""Each earlier release, installed from git, stores something in every format. This one then opens it."""

import json
import shutil
import subprocess
import sys

import pytest
from support.env import ok, put
from support.origins import Origin
from support.records import ROOT
from support.scripted import ScriptedModel, call

RELEASES = {"0.1.0": "73341eb"}
pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(scope="module", params=RELEASES)
def old_command(request, tmp_path_factory):
    top, uv = tmp_path_factory.mktemp("release"), shutil.which("uv") or ROOT / ".tools/uv/bin/uv"
    script = """mkdir src && git -C "$1" archive "$2" | tar -xC src && "$3" venv -q --python "$4" venv &&
        "$3" pip install -q --python venv -c "$1/constraints.txt" ./src"""
    arguments = ROOT, RELEASES[request.param], uv, sys.executable
    subprocess.run(["sh", "-c", script, "sh", *arguments], cwd=top, check=True)
    return top / "venv/bin/sandbox"


@pytest.fixture
def old(old_command, env):
    def run(*args):
        environ = env.environ | {"SANDBOX_WARM": "0"}
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        return subprocess.run([old_command, *map(str, args)], cwd=env.work, env=environ, **options)

    return run


def test_its_configs_and_trust_hold(env, old):
    ok(old("init"))
    config = env.work / "sandbox.toml"
    assert "version = 1" in config.read_text()
    ok(env.run("true"))
    put(config, 'env.set.FROM_PROJECT = "project"\nenv.keep = ["SERVICE_TOKEN"]\nlimits.timeout = "1m"')
    put(env.home / ".config/sandbox/config.toml", '[env.set]\nFROM_USER = "user"')
    ok(old("trust"))
    script = "echo $FROM_PROJECT $FROM_USER ${SERVICE_TOKEN:+kept}"
    assert ok(old("exec", "--", "sh", "-c", script)) == ok(env.sh(script)) == "project user kept\n"
    put(config, 'env.keep = ["*"]')
    assert "not trusted" in env.run("true").stderr


def test_its_records_verify_and_can_be_searched(env, old):
    url = f"http://localhost:{Origin(env, tls=False).port}"
    old("exec", "--allow", url, "--", "curl", "-s", f"{url}/asked", "http://refused.test/")
    [record] = env.state.glob("runs/*.jsonl")
    stored = record.read_text()
    ok(env.run("true"))
    assert ok(env.cli("verify")).count("sound:") == 2
    events = list(map(json.loads, ok(env.cli("logs", record.stem, "--format", "json")).splitlines()))
    assert events == list(map(json.loads, stored.splitlines()))
    assert "refused.test" in ok(env.cli("logs", "--verdict", "deny")) and record.stem in ok(env.cli("runs"))
    ok(env.cli("report", "-o", env.root / "report.html"))
    assert "refused.test" in (env.root / "report.html").read_text() and record.read_text() == stored


def test_its_held_changes_apply_and_undo(env, old):
    env.repo()
    env.host("echo one > kept; echo gone > gone; git add .; git commit -qm files")
    script = "echo two > kept; rm gone; mkdir -p a/b; printf '\\0' > a/b/binary; ln -s kept link; git commit -qam held"
    ok(old("exec", "--review", "--", "sh", "-c", script))
    state = "git log --format=%s; git status --short; cat kept; ls -R"
    before = env.host(state)
    assert "+two" in ok(env.cli("diff", "last"))
    ok(env.cli("apply", "last"))
    assert env.host("git log -1 --format=%s; git status --short; cat link") == "held\n?? a/\n?? link\ntwo\n"
    assert (env.work / "a/b/binary").read_bytes() == b"\0"
    ok(env.cli("apply", "last", "--undo"))
    assert env.host(state) == before


def test_what_it_applied_can_be_undone(env, old):
    put(env.work / "file", "one\n")
    ok(old("exec", "--review", "--", "sh", "-c", "echo two > file"))
    ok(old("apply", "last"))
    ok(env.cli("apply", "last", "--undo"))
    assert (env.work / "file").read_text() == "one\n"


def test_its_conversation_goes_on(env, old):
    model = ScriptedModel(
        env, call("Bash", command="echo first | tee a"), "noted", call("Bash", command="cat a")
    )
    ok(old("run", *model.flags, "the first task"))
    ok(model.run("--resume", "last", task="the second task"))
    assert [output.strip() for output in model.outputs] == ["exit code 0\nstdout:\nfirst"] * 2
    assert all(
        text in json.dumps(model.requests[-1]) for text in ("the first task", "noted", "the second task")
    )
    ok(env.cli("apply", "last"))
    assert (env.work / "a").read_text() == "first\n"


def test_its_batch_is_not_done_again(env, old):
    lines = [json.dumps({"id": name, "command": ["sh", "-c", f"echo {name} | tee {name}"]}) for name in "ab"]
    file = put(env.root / "tasks.jsonl", lines[0])
    first = json.loads(ok(old("batch", file, "--timeout", "60")))
    put(file, "\n".join(lines))
    results = {
        row["id"]: row for row in map(json.loads, ok(env.cli("batch", file, "--timeout", "60")).splitlines())
    }
    assert first.items() <= results["a"].items() and results["b"]["stdout"] == "b\n"
    assert "+a" in ok(env.cli("diff", first["run"]))

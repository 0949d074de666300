"""What later releases must keep: the public names, and every stored format."""

import dataclasses
import hashlib
import inspect
import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from support.env import COMMAND, ok, put
from support.records import ROOT, cli
from support.scripted import ScriptedModel

import sandbox
from sandbox.cli import commands
from sandbox.policy.taint import Taint

SAMPLES = ROOT / "tests/samples"


def keys(schema, node, prefix):
    for option in (node, *node.get("anyOf", ())):
        option = schema["$defs"][option["$ref"].split("/")[-1]] if "$ref" in option else option
        for name, inner in option.get("properties", {}).items():
            yield f"config {prefix}{name}"
            yield from keys(schema, inner, f"{prefix}{name}.")
        for inner in (option.get("items"), option.get("additionalProperties")):
            yield from keys(schema, inner, f"{prefix}*.") if isinstance(inner, dict) else ()


def surface():
    for name in commands.COMMANDS:
        options = (
            option for each in commands.load(name).params for option in (*each.opts, *each.secondary_opts)
        )
        yield from (f"command {name} {option}".strip() for option in ("", *options) if option[:1] in "-")
    schema = sandbox.Policy.model_json_schema()
    yield from keys(schema, schema, "")
    for name in sandbox.__all__:
        thing = getattr(sandbox, name)
        yield f"library {name}"
        members = {"": thing} | ({} if name in ("Policy", "load_policy") else vars(thing))
        fields = (
            [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        )
        for member in (
            *fields,
            *(each for each in members if each[:1] != "_" or (each == "__init__" and "Process" not in name)),
        ):
            yield f"library {name} {member}".strip()
            if inspect.isfunction(function := members.get(member)):
                yield from (
                    f"library {name} {member} {each}"
                    for each in inspect.signature(function).parameters
                    if each != "self"
                )


def test_the_public_surface_is_the_listed_one():
    assert set(surface()) == set((SAMPLES / "surface.txt").read_text().splitlines())


def test_held_changes_and_a_conversation_of_the_first_format_open(env):
    run = json.loads((SAMPLES / "record-v1.jsonl").read_text().splitlines()[0])["run"]
    shutil.copytree(SAMPLES / "held-v1", env.state / "held" / run)
    for sample, place in {
        "held-v1/held.json": f"held/{run}/held.json",
        "record-v1.jsonl": f"runs/{run}.jsonl",
        "conversation-v1.jsonl": f"conversations/{run}/conversation.jsonl",
    }.items():
        put(
            env.state / place,
            (SAMPLES / sample).read_text().replace("/tmp/sample/home/project", str(env.work)),
        )
    put(env.work / "a.txt", "one\n")
    model = ScriptedModel(env)
    ok(model.run("--resume", run))
    ok(env.cli("apply", "last"))
    assert len(model.outputs) == 4 and [(env.work / name).read_text() for name in ("a.txt", "b.txt")] == [
        "two\n",
        "new\n",
    ]


def install_held(env, sample, **replacements):
    shutil.copytree(SAMPLES / sample, env.state / "held/abc")
    text = (SAMPLES / sample / "held.json").read_text().replace("/tmp/sample/home/project", str(env.work))
    for old, new in replacements.items():
        text = text.replace(f'"{old}"', f'"{new}"')
    put(env.state / "held/abc/held.json", text)
    return sandbox.Changes("abc")


@pytest.mark.parametrize("stage", ["held", "applying"])
def test_held_commits_of_the_first_format_diff_apply_and_undo(env, stage):
    env.environ |= dict.fromkeys(["GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"], "1800000000 +0000")
    env.repo()
    changes, state = (
        install_held(env, "held-v1-git", held=stage),
        "git fsck; git status -suno; git log --format=%s",
    )
    assert "second" in changes.diff() and "+two" in changes.diff()
    changes.apply()
    assert env.host(state) == "second\nfirst\n" and not changes
    assert stage == "applying" or not list(env.work.rglob("*.pyc"))
    changes.undo()
    assert env.host(f"({state}) | grep -v dangling; cat a.txt") == "first\none\n"


def test_held_changes_of_the_second_format_open(env):
    env.host("mkdir bin; (echo run; seq 2 8; echo user) > a.txt")
    changes = install_held(env, "held-v2")
    assert list(changes.apply().held_back) == ["bin/tool"] and changes.undo() == ("a.txt",)
    assert changes.apply(merge=True).merged == ("a.txt",)


def test_trust_of_the_first_format_holds(env):
    config = put(env.work / "sandbox.toml", 'env.keep = ["*"]')
    name = hashlib.sha256(bytes(config)).hexdigest()
    put(env.state / f"trust/{name}.json", (SAMPLES / "trust-v1.json").read_text())
    assert sandbox.load_policy().env.keep == ("*",)


def test_a_taint_list_of_the_first_format_opens(env):
    shutil.copytree(SAMPLES / "taint-v1", env.state / "taint")
    taint = Taint(["/tmp/sample/home/project"])
    assert taint.past_roots("/tmp/sample/home/project/a") == ["/tmp/sample/home/project"]
    assert taint.is_being_written("/tmp/sample/home/project")
    assert sorted(kind for kind, _ in taint.guards) == ["config", "dotenv", "link"]


def test_a_batchs_progress_of_the_first_format_opens(env):
    file = put(env.root / "tasks.jsonl", '{"id": "a", "command": ["false"]}')
    ok(env.cli("batch", file, "--dry-run"))
    [path] = env.state.glob("batches/*.sqlite")
    path.unlink()
    with closing(sqlite3.connect(path)) as database:
        database.executescript((SAMPLES / "batch-v1.sql").read_text())
    assert json.loads(ok(env.cli("batch", file)))["run"] == "c9ceef437876"


def test_a_config_of_the_first_format_opens(env):
    policy = sandbox.load_policy(config=SAMPLES / "config-v1.toml")
    assert policy.limits.memory == 2 << 30 and policy.mcp and policy.hooks.PreToolUse and policy.audit.forward


@pytest.mark.parametrize("name", commands.COMMANDS)
def test_every_command_has_help(env, name):
    assert ok(cli(name, "--help")).startswith(f"Usage: sandbox {name}")


def test_completion_and_a_closed_pipe(env):
    asking = {"_SANDBOX_COMPLETE": "complete_bash", "COMP_WORDS": "sandbox exec --allo", "COMP_CWORD": "2"}
    assert ok(env.cli(env=env.environ | asking)).split() == ["--allow"]
    assert env.host(f"{COMMAND} init --schema 2>&1 | head -c1") == "{"

import json
import subprocess

from jsonschema import Draft202012Validator
from support.env import COMMAND, ok
from support.origins import Origin
from support.records import ROOT, SAMPLE
from support.scripted import Model, call

SCHEMA = json.loads((ROOT / "docs/record.schema.json").read_text())


def test_real_records_and_the_sample_fit_the_schema(env):
    origin, tunnelled = Origin(env), Origin(env, "pinned.test")
    script = f'curl -H "A: $SERVICE_TOKEN" --noproxy "*" {origin.url} {tunnelled.url} https://no.test; curl http://no.test'
    flags = [
        *origin.flags,
        *tunnelled.flags,
        "--tunnel",
        "pinned.test",
        "--secret",
        "SERVICE_TOKEN@origin.test",
    ]
    ok(Model(env, call("Bash", command=script)).run(*flags))
    events = env.events()
    for event in (*events, *map(json.loads, SAMPLE.read_text().splitlines())):
        Draft202012Validator(SCHEMA).validate(event)
    assert {event["type"] for event in events} == set(SCHEMA["properties"]["type"]["enum"]) - {"guard"}


def test_on_a_full_disk_requests_are_refused(env):
    origin = Origin(env)
    env.state.mkdir(parents=True)
    inner = f"curl -s '{origin.url}/[1-400]' | tail -1"
    small = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64k x "$0" && "$@"; cat "$0"/runs/*',
    ]
    done = subprocess.run(
        [*small, env.state, COMMAND, *env.exec_args("sh", "-c", inner, flags=origin.flags)],
        env=env.environ,
        capture_output=True,
        text=True,
    )
    assert "cannot be put on record" in done.stdout and 0 < len(origin.paths) < 400, done.stderr
    assert all(f'"path":"{path}"' in done.stdout for path in origin.paths)

"""The tables give the same results on `light_models` as on pydantic. Each side runs this file in its own process."""

import datetime
import json
import random
import subprocess
import sys
import tomllib
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
VALUES = (
    *(None, True, False, 0, 1, -1, 5, 70000, 1.5, 3.0, float("inf"), float("nan"), "", " ", "1", "true"),
    *("a\0", "x" * 300, 2, 3600, "10s", "1h", "512M", "b.test", ["b.test"], ["A", "B"]),
    *("example.com", "GET example.com/a/*", "5m", "90d", "2G", " Docker ", "anthropic", "/app", "~/.a.json", "1:2"),
    *([], [""], ["example.com", "*.example.com:8443"], [1, "2:3"], ["A"], ("a",), {"a"}, [["a"]], {}),
    *({"A": "b"}, {"A": 1}),
    *({"A": ["example.com"]}, {"a.test": "127.0.0.1"}, {"a": {}}, {"a": {"url": "http://example.com", "unknown": 1}}),
    *(["syslog+udp://example.com"], [{"url": "https://example.com", "headers": {"A": " b "}}], Path("a"), b"a"),
    *([{"command": "a", "if": "Bash", "async": 1, "matcher": ""}], [{"command": "a", "condition": "b"}], [{}]),
    {"a": {"command": ["a"], "description": "b", "parameters": {"when": datetime.date(2020, 1, 2), "list": [1.5]}}},
    {"a": {"files": {"~/a.json": {"from_host": ["a"], "login": True, "force": {"a": {"b": float("inf")}}}}}},
)  # fmt: skip
DUMPS = (
    *({}, {"mode": "json"}, {"exclude_unset": True}, {"exclude_none": True}),
    {"mode": "json", "exclude_defaults": True},
    *({"include": {"network", "user"}}, {"exclude": {"hooks"}}, {"include": {"limits": True, "agent": {"api"}}}),
)  # fmt: skip


def comparable(schema, definitions):
    """Without what only JSON schemas and serializers read, and with references replaced by their targets."""
    if isinstance(schema, list):
        return [comparable(each, definitions) for each in schema]
    if not isinstance(schema, dict):
        return getattr(schema, "__qualname__", schema)
    if schema.get("type") == "definitions":
        return comparable(schema["schema"], {each["ref"]: each for each in schema["definitions"]})
    if schema.get("type") == "definition-ref":
        return comparable(definitions[schema["schema_ref"]], definitions)
    unused = "metadata ref title model_name computed_fields custom_init root_model "
    unused += "json_schema_input_schema serialization_alias"
    return {
        key: comparable(value, definitions)
        for key, value in schema.items()
        if key not in unused.split() and (key, value) != ("default_factory_takes_data", False)
    }


def configs(policy_class):
    for path in sorted(
        (*ROOT.glob("sandbox/policy/builtin/*.toml"), *ROOT.glob("tests/samples/config-*.toml"))
    ):
        yield tomllib.loads(path.read_text())
    keys = [(name,) for name in (*policy_class.model_fields, "netwrok")]
    for name, field in policy_class.model_fields.items():
        keys += [(name, key) for key in (*getattr(field.annotation, "model_fields", ()), "alow")]
    single = [{key[0]: {key[1]: value} if key[1:] else value} for key in keys for value in VALUES]
    yield from single
    choose = random.Random(1).choice
    yield from (choose(single) | choose(single) for _ in range(300))


def results(is_light):
    from sandbox.policy import light_models

    light_models.in_use = is_light
    from sandbox import Policy, PolicyError

    outcomes, default = {}, Policy()
    for tables in configs(Policy):
        try:
            policy = Policy(**tables)
        except PolicyError as error:
            outcomes[repr(tables)] = str(error)
            continue
        copy = policy.model_copy(update={"image": "other"})
        outcomes[repr(tables)] = [
            *(repr(policy.model_dump(**options)) for options in DUMPS),
            repr(copy.model_dump(exclude_unset=True)),
            (
                policy == default,
                policy == Policy(**dict(policy)),
                hash(policy.limits) == hash(default.limits),
            ),
        ]
    schema = light_models.model_schema(Policy) if is_light else dict(Policy.__pydantic_core_schema__)
    return {"outcomes": outcomes, "schema": comparable(schema, {}), "has_pydantic": "pydantic" in sys.modules}


@cache
def both():
    sides = [
        subprocess.Popen([sys.executable, "-I", __file__, side], stdout=subprocess.PIPE)
        for side in ("light", "")
    ]
    return [json.loads(side.communicate()[0]) for side in sides]


def test_the_validator_gets_the_same_schema():
    light, full = both()
    assert (light["has_pydantic"], full["has_pydantic"]) == (False, True)
    assert light["schema"] == full["schema"]


def test_configs_give_the_same_values_and_the_same_errors():
    light, full = (side["outcomes"] for side in both())
    assert {key: (light[key], value) for key, value in full.items() if light[key] != value} == {}
    assert 500 < sum(isinstance(outcome, list) for outcome in full.values()) < len(full) - 500


@pytest.mark.parametrize("flags", [(), ("--allow", "example.com", "--timeout", "5")])
def test_a_cold_start_imports_neither_pydantic_nor_typer(env, flags):
    code = "from sandbox.cli.main import main; main()"
    argv = [sys.executable, "-I", "-X", "importtime", "-c", code, "exec", *flags, "--", "true"]
    done = subprocess.run(argv, cwd=env.work, env=env.environ, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "sandbox.policy.models" in imported
    assert not imported & {"pydantic", "pydantic_core", "typer"}


if __name__ == "__main__":
    print(json.dumps(results(is_light=bool(sys.argv[1]))))

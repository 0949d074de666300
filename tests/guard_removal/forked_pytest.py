"""Runs pytest in a fork for each line of stdin. Libraries are imported once, and the project's code in each fork."""

import json
import os
import sys
import tempfile
from importlib import import_module

import pytest
from support.network import isolate

_LIBRARIES = (
    *("anthropic", "asyncio", "cryptography.x509", "docker", "h11", "h2.connection", "httpx", "hypothesis.strategies"),
    *("openai", "psutil", "pydantic.main", "sqlite3", "typer", "wcmatch.glob", "yaml"),
)  # fmt: skip


def _run(arguments, backend, needs_docker, output):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ["TEST_BACKENDS"] = backend
    if not needs_docker:
        isolate()
    sys.exit(pytest.main(["-p", "no:cacheprovider", "-p", "no:xdist", *arguments]))


for name in _LIBRARIES:
    import_module(name)
assert not any(name.startswith("sandbox") for name in sys.modules)
for line in sys.stdin:
    output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
    if not (pid := os.fork()):
        _run(*json.loads(line), output.fileno())
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with output:
        output.seek(0)
        print(json.dumps([status, output.read()]), flush=True)

"""Each API against a real server. `scripts/test-slow model` runs it, with a URL or a GGUF file in REAL_MODEL.

A file is served by `llama-server` from PATH, with a small context and a template that checks the order of roles.
"""

import json
import os
import shutil
import subprocess
from contextlib import suppress
from urllib.request import urlopen

import pytest
from support.env import ok, put, wait_for
from support.origins import daemon, free_port

SERVER = shutil.which("llama-server") or "llama-server"  # Before a test replaces PATH.
TOOLS = (
    "Bash Read Write Edit ApplyPatch Glob Grep WebFetch TaskCreate TaskUpdate TaskList TaskGet Agent Skill"
)
TEMPLATE = """{%- for m in messages %}
{%- if not loop.first and m.role == 'system' %}{{ raise_exception('System message must be first') }}{% endif %}
{%- if not loop.first and m.role == messages[loop.index0 - 1].role %}{{ raise_exception('Roles must alternate') }}
{%- endif %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


@pytest.fixture
def url(env):
    if "://" in (model := os.environ["REAL_MODEL"]):
        return model.rstrip("/").removesuffix("/v1")
    port, template = free_port(), put(env.root / "template.jinja", TEMPLATE)
    flags = f"--host 127.0.0.1 --port {port} --jinja -c 2048 -n 40 -np 1 -t 1 --temp 0".split()
    daemon(
        env,
        [SERVER, "-m", model, *flags, "--chat-template-file", template],
        port,
        stderr=subprocess.DEVNULL,
    )

    def loaded():
        with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
            return True

    wait_for(loaded)
    return f"http://127.0.0.1:{port}"


@pytest.mark.parametrize("api", ["responses", "chat", "anthropic"])
def test_a_conversation_is_answered_cached_and_compacted(env, url, api):
    def run(task, *flags):
        result = env.cli("run", "--json", "--in-place", *flags, task, timeout=600)
        events = [json.loads(line) for line in result.stdout.splitlines()]
        assert events[-1]["answer"], result.stdout  # A small model may talk until it is cut short.
        return events

    server = ["--api", api, "--base-url", url + "/v1" * (api != "anthropic"), "--model", "local"]
    events = run("Say hello.", *server, "--disallowedTools", TOOLS.replace(" ", ","))
    assert (
        "".join(each["text"] for each in events if each["type"] == "text_delta").strip()
        == events[-1]["answer"]
    )
    assert run("Say goodbye.", "--resume", "last")[-1]["cached_tokens"] > 100
    if "://" not in os.environ["REAL_MODEL"]:
        assert "compacted" in [each["type"] for each in run("Say hello. " * 700, "--resume", "last")]
    ok(env.cli("verify"))

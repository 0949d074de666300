import re
import subprocess
import sys
import tomllib

import pytest
from support.env import ok, put
from support.manual import blocks
from support.records import ROOT
from support.scripted import ScriptedModel, call

from sandbox import Policy

PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "sh", "python")], ids=lambda page: page.name
)
def test_the_examples_run_as_written(env, page):
    argv = [
        "unshare",
        "--map-root-user",
        "--net",
        *("--pid", "--mount-proc", "--kill-child"),  # The fork server that the examples start ends with them.
        sys.executable,
        "-m",
        "support.manual",
        page,
        env.root / "manual",
    ]
    ok(subprocess.run(argv, cwd=ROOT / "tests", capture_output=True, text=True))


def test_configs_are_valid_and_links_files_and_tests_exist():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    for page in PAGES:
        text = page.read_text()
        assert all(Policy(**tomllib.loads(config)) for _, config in blocks(page, "toml"))
        assert [link for link in re.findall(r"\]\(([^)#]+)", text) if not (page.parent / link).exists()] == []
        assert [
            name
            for name in re.findall(r"`(test_\w+)`", text)
            if f"def {name}(" not in tests and "_as_user" not in name
        ] == []


@pytest.mark.parametrize("page", ["SECURITY.md", "docs/architecture.md"])
def test_the_code_that_a_reviewer_is_sent_to_exists(page):
    references = re.findall(r"`(\w+/[\w/.]+)(?::(\w+))?`", (ROOT / page).read_text())
    assert len(references) > 20
    for name, symbol in references:
        source = (
            ROOT / ("" if name.startswith(("proxy/", "agent/", "bin/")) else "sandbox") / name
        ).read_text()
        assert not symbol or re.search(rf"(?m)(def |class |^){symbol}\b", source), f"{name} has no {symbol}"


def test_the_extensions_work_as_written(env):
    (_, hook), _ = blocks(ROOT / "docs/hooks.md", "toml")
    _, (_, tool) = blocks(ROOT / "docs/extensions.md", "toml")
    (_, rule), (_, command), (_, skill), (_, subagent) = blocks(ROOT / "docs/instructions.md", "markdown")
    put(env.work / ".claude/rules/api.md", rule)
    put(env.work / ".claude/commands/fix.md", command)
    put(env.work / ".claude/agents/reviewer.md", subagent)
    put(env.work / ".agents/skills/release/SKILL.md", skill)
    steps = [
        call("Write", file_path="package-lock.json", content=""),
        call("CountLines", path=".claude/agents/reviewer.md"),
    ]
    steps += [call("Skill", skill="release"), call("Agent", subagent_type="reviewer", prompt="look")]
    model = ScriptedModel(env, steps, "looks fine")
    ok(model.run("--config", put(env.root / "c.toml", hook + tool)))
    refused, counted, loaded, reviewed = model.outputs
    assert "npm install" in refused and "bump.sh" in loaded and (counted, reviewed) == ("7", "looks fine")


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_benchmarks_run(env):
    argv = [
        sys.executable,
        "-m",
        "bench",
        "--quick",
        "startup",
        "named",
        "taint",
        "traffic",
        "workloads",
        "scale",
        "review",
        "agent",
        "audit",
        "batch",
        "peers",
    ]
    assert ok(subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)).count("\n") > 25

"""The distribution: what it declares, what it installs, and that it runs outside the checkout."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support.env import ok, put
from support.origins import Origin
from support.records import ROOT
from support.scripted import ScriptedModel, call
from support.toolchains import HOST

from sandbox.util.extension import pydantic_extension

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT = PYPROJECT["project"]
EXTRAS = [line for lines in PROJECT["optional-dependencies"].values() for line in lines]
DATA_FILES = (
    "sandbox/images/proxy/Dockerfile",
    "sandbox/backends/seatbelt/base.sbpl",
    "sandbox/audit/page/page.js",
    "sandbox/policy/starter.toml",
    "sandbox_first_agent/cli/tui/chat.tcss",
)


def applicable(lines):
    return [each for each in map(Requirement, lines) if not each.marker or each.marker.evaluate()]


def imported_modules():
    for path in (path for folder in ("sandbox", "proxy", "agent") for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_the_declared_dependencies_are_exactly_the_imported_ones():
    providers = metadata.packages_distributions() | {"pyseccomp": ["pyseccomp"]}  # Not installed on macOS.
    modules = set(imported_modules()) - sys.stdlib_module_names - {"sandbox"}
    modules.add(pydantic_extension.__name__.partition(".")[0])  # Loaded by name.
    imported = {canonicalize_name(providers[module][0]) for module in modules}
    assert imported == {
        canonicalize_name(Requirement(line).name) for line in PROJECT["dependencies"] + EXTRAS
    }


def test_every_dependency_is_pinned_without_a_url():
    text = (ROOT / "constraints.txt").read_text()
    pins = applicable(line for line in text.splitlines() if not line.startswith("#"))
    assert "://" not in text and all(re.fullmatch(r"==[\w.]+", str(pin.specifier)) for pin in pins)
    versions = {canonicalize_name(pin.name): str(pin.specifier)[2:] for pin in pins}
    for wanted in applicable(PROJECT["dependencies"] + EXTRAS + PYPROJECT["dependency-groups"]["dev"]):
        assert versions[canonicalize_name(wanted.name)] in wanted.specifier, "run scripts/pin"


def uv(*arguments):
    environ = HOST | {"UV_BUILD_CONSTRAINT": str(ROOT / "constraints.txt")}
    argv = [sys.executable, "-m", "uv", "-q", *arguments]
    ok(subprocess.run(argv, env=environ, capture_output=True, text=True))


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_it_installs_outside_the_checkout_and_does_the_main_job(env, source):
    """The libraries are borrowed from this environment, which saves fetching them again."""
    copy, venv = env.root / "copy", env.root / "venv"
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, copy, symlinks=True, ignore=ignored)
    if source == "wheel":
        uv("build", "--wheel", copy)
        [package] = copy.glob("dist/*.whl")
    else:
        env.host(f"cd {copy}; git init -q; git add -A; git commit -qm copy")
        package = f"git+file://{copy}"
    uv("venv", "-p", sys.executable, venv)
    [site] = venv.glob("lib/*/site-packages")
    before = set(site.iterdir())
    uv("pip", "install", "-p", venv, "--no-deps", package)
    shutil.rmtree(copy)
    installed = {path.name for path in set(site.iterdir()) - before if path.suffix != ".dist-info"}
    assert installed - {"__pycache__"} == {"sandbox", "sandbox_first_agent", "sandbox_first_proxy"}
    assert [name for name in DATA_FILES if not (site / name).is_file()] == []

    for name in ("proxy", "agent"):
        put(
            site / name / "__init__.py",
            "raise SystemExit('the package of another distribution was imported')",
        )
    put(site / "borrowed.pth", "\n".join(path for path in sys.path if path.endswith("site-packages")))
    origin = Origin(env)
    model = ScriptedModel(env, call("Bash", command=f"curl -sS {origin.url}"))

    def sandbox(*arguments):
        environ = env.environ | {"SANDBOX_WARM": "0"}  # A fork server would outlive this installation.
        return ok(
            subprocess.run([venv / "bin/sandbox", *arguments], env=environ, capture_output=True, text=True)
        )

    assert sandbox(*env.exec_args("curl", "-sS", origin.url, flags=origin.flags)) == "hello"
    sandbox("run", "--base-url", model.url, *origin.flags, "fetch it")
    assert "hello" in model.outputs[0]

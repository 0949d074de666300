import ast
import os
import resource
import subprocess
import sys
from contextlib import ExitStack

import pytest
from support.env import put
from support.records import ROOT

import sandbox
from sandbox import PolicyError
from sandbox.integrations.adapter import empty_workspace, policy_from


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (
                f"{'sandbox..' if node.level else ''}{node.module}.{alias.name}" for alias in node.names
            )


def test_the_adapters_use_only_the_public_library():
    paths = (ROOT / "sandbox/integrations").rglob("*.py")
    ours = {name for path in paths for name in imports_of(path) if name.startswith("sandbox")}
    public = {f"sandbox.{name}" for name in sandbox.__all__}
    assert (
        ours & public
        and {name for name in ours - public if not name.startswith("sandbox.integrations.")} == set()
    )


@pytest.mark.parametrize(
    ("module", "framework", "extra"),
    [("deepagents",) * 3, ("harbor",) * 3, ("openai_agents", "agents", "openai-agents")],
)
def test_a_missing_framework_names_its_extra(module, framework, extra):
    source = f"import sys; sys.modules['{framework}'] = None; import sandbox.integrations.{module}"
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.stderr.endswith(f"pip install 'sandbox-first[{extra}]'\n")


def test_a_policy_file_is_read_alone(env):
    put(env.home / ".config/sandbox/config.toml", 'network.allow = ["user.test"]')
    put(env.work / "sandbox.toml", 'network.deny = ["workspace.test"]')
    network = policy_from(put(env.root / "p.toml", 'network.allow = ["named.test"]')).network
    assert (network.allow, network.deny) == (("named.test",), ())


@pytest.mark.parametrize("source", ["", "missing.toml", {"network": {}}, 7])
def test_what_is_no_policy_is_refused(env, source):
    with pytest.raises(PolicyError):
        policy_from(source)


def test_a_workspace_is_removed_however_deep_it_is(env):
    with ExitStack() as cleanup:
        workspace = empty_workspace(sandbox.Policy(), cleanup)[1]
        subprocess.run(["mkdir", "-p", "d/" * 1500], cwd=workspace, check=True)
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        env.cleanup.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    assert not os.path.exists(workspace)

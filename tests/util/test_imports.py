"""Nothing that we import comes from the workspace, even when that is on sys.path."""

import subprocess
import sys
import venv

from support.env import COMMAND, ok, put, wait_for
from support.records import ROOT

from sandbox.util import imports

# A late import of ours, one of a library's, a probe for an optional module, and what `site` looks for.
PLANTED = ("wcmatch", "pydantic", "difflib", "msvcrt", "brotlicffi", "sitecustomize", "sandbox_first_proxy")


def plant(env):
    for name in PLANTED:
        put(env.work / f"{name}.py", f"open({str(env.root / 'ran')!r}, 'a').write('{name} ')")


def test_the_library_imports_nothing_from_the_programs_folder_and_the_program_still_can(env):
    plant(env)
    put(env.work / "mine.py", "ANSWER = 'no'")
    source = """
from sandbox import Policy, Sandbox
asked = []
def ask(host, port):
    import mine
    asked.append(mine.ANSWER)
    return mine.ANSWER
with Sandbox(Policy(filesystem={"hide": ["*.pem"], "review": True}), ask=ask) as box:
    box.run(["sh", "-c", "echo a > a; curl -s http://a.test"])
box.changes.diff()
print(asked)
"""
    assert ok(subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)) == "['no']\n"
    assert not (env.root / "ran").exists(), (env.root / "ran").read_text()


def test_a_folder_on_pythonpath_does_not_count_as_installed_by_its_name(env):
    planted = put(env.work / "vendor/site-packages/pydantic.py", "raise SystemExit(3)")
    environ = env.environ | {"PYTHONPATH": str(planted.parent)}
    sources = ("from sandbox import Sandbox", "import pydantic")
    assert [subprocess.run([sys.executable, "-c", code], env=environ).returncode for code in sources] == [
        0,
        3,
    ]


def test_no_process_of_ours_imports_from_a_project_that_is_installed_as_editable(env):
    venv.create(prefix := env.root / "env", symlinks=True)
    [site] = prefix.glob("lib/*/site-packages")
    libraries = [folder for folder in sys.path if folder.endswith("site-packages")]
    put(site / "paths.pth", "\n".join([str(env.work), *libraries]))
    for name, folder in (("sandbox", "sandbox"), ("sandbox_first_proxy", "proxy")):
        (site / name).symlink_to(ROOT / folder)
    put(prefix / "bin/sandbox", (ROOT / COMMAND).read_text(), 0o755)
    plant(env)
    options = {"env": env.environ | {"SANDBOX_WARM": "0"}, "text": True, "stdout": subprocess.PIPE}
    script = "git init -q; touch .git/hooks/update; curl -s http://a.test; exec sleep 60"
    with subprocess.Popen([prefix / "bin/sandbox", "exec", "sh", "-c", script], **options) as launcher:
        assert launcher.stdout.read(1)  # The proxy has answered.
        launcher.kill()
    wait_for(lambda: not (env.work / ".git/hooks/update").exists())  # The watchdog has run.
    assert not (env.root / "ran").exists(), (env.root / "ran").read_text()


def test_the_top_of_a_checkout_is_not_searched(tmp_path, monkeypatch):
    monkeypatch.setattr(imports, "_ROOT", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    assert str(tmp_path) in imports.installed_folders()
    (tmp_path / "pyproject.toml").touch()
    imports._is_installed.clear()
    assert str(tmp_path) not in imports.installed_folders()

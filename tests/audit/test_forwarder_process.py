import os

import psutil
import pytest
from support.env import put, wait_for
from support.origins import Origin
from support.records import ROOT, Run

from sandbox.audit import forwarder_process
from sandbox.policy.models import Policy


def forwarded_run(collector):
    return Run(policy=Policy(audit={"forward": [f"http://127.0.0.1:{collector.port}/v1/logs"]}))


@pytest.fixture(autouse=True)
def wait_for_the_report(monkeypatch):
    monkeypatch.setattr(forwarder_process, "_REPORT_TIMEOUT_SECONDS", 60)


def test_the_forwarder_has_its_own_session_and_none_of_the_users_environment(env, monkeypatch):
    # This one sleeps in place of forking, so that its pid is known.
    monkeypatch.setattr(forwarder_process, "_BOOTSTRAP", "import time; time.sleep(60)")
    run = forwarded_run(Origin(env, tls=False))
    process = psutil.Process(run.run_log._forwarder._process.pid)
    env.cleanup.callback(run.end)
    env.cleanup.callback(process.kill)
    wait_for(lambda: "-c" in process.cmdline())
    assert (process.environ(), process.cwd(), os.getsid(process.pid)) == ({}, "/", process.pid)


def test_the_forwarder_imports_nothing_else_from_beside_the_package(env, monkeypatch):
    (env.work / "sandbox").symlink_to(ROOT / "sandbox")
    monkeypatch.setattr(forwarder_process, "__file__", str(env.work / "sandbox/audit/forwarder_process.py"))
    # The standard library tries to import these, which exist only on Windows.
    for name in ("nt", "_winapi", "msvcrt"):
        put(env.work / f"{name}.py", f"open({str(env.root / 'imported')!r}, 'w'); raise ImportError")
    collector = Origin(env, tls=False)
    forwarded_run(collector).end()
    wait_for(lambda: collector.requests)
    assert not (env.root / "imported").exists()


@pytest.mark.parametrize(("output", "warning"), [("ok", ""), ("it answers 401",) * 2, ("", "has died")])
def test_the_launcher_warns_unless_the_forwarder_reports_ok(env, monkeypatch, capsys, output, warning):
    monkeypatch.setattr(
        forwarder_process, "_BOOTSTRAP", f"import sys; sys.stdin.read(); print({output!r}, end='')"
    )
    forwarded_run(Origin(env, tls=False)).end()
    stderr = capsys.readouterr().err
    assert warning in stderr and bool(stderr) == bool(warning)

import pytest
from support import oci
from support.env import ok, put
from support.image_sources import FakeEngine, LoopbackRegistry

from sandbox.audit.writer import AuditLog
from sandbox.util.errors import AuditLogError


@pytest.fixture
def name(env):
    FakeEngine(env)
    (registry := LoopbackRegistry(env)).allow_plain_http()
    return registry.push("app", oci.Image(oci.programs("true")).oci_files())


def test_a_pull_has_a_sealed_record_with_the_labels_of_its_run(env, name):
    put(env.home / ".config/sandbox/config.toml", 'audit.labels.team = "ours"')
    for _ in range(2):
        ok(env.run("true", flags=["--backend", "bubblewrap", "--image", name]))
    logs = [env.events(path.stem) for path in env.state.glob("runs/*.jsonl")]
    [(start, request, end)] = [events for events in logs if events[0]["command"] == ["images", "pull", name]]
    assert name.startswith(f"{request['host']}:{request['port']}/") and request["purpose"] == "image"
    assert start["labels"] == {"team": "ours"} and end["exit_code"] == 0
    ok(env.cli("verify", "--complete"))
    assert "for the image" in ok(env.cli("logs", start["run"]))


def test_with_no_record_there_is_no_pull(env, name, monkeypatch):
    def write(self, kind, real=AuditLog.write, **fields):
        if kind == "network":
            raise AuditLogError("the disk is full")
        return real(self, kind, **fields)

    monkeypatch.setattr(AuditLog, "write", write)
    with pytest.raises(AuditLogError):
        oci.prepare(env, name)
    assert not list(env.state.glob("images/*/image.json"))

import json

from support.collectors import Otlp, backlog_of, configure, waiting, waiting_run
from support.env import ok, put
from support.records import Run, cli

from sandbox.cli import doctor


def test_doctor_shows_and_delivers_a_backlog_and_keeps_no_token(env, monkeypatch):
    monkeypatch.setattr(doctor, "_check_backend", lambda name, *_: doctor.BackendReport(name))
    collector, before = Otlp(env), Run().end()
    collector.answer = lambda _, handler: 200 if handler.headers["Authorization"] == "fake-new" else 401
    configure(collector.url, headers='{ Authorization = "fake-old" }')
    run = waiting_run(collector.url)
    failed = cli("doctor", "--deliver")
    assert failed.returncode == 1 and "it answers 401" in failed.stdout
    text, document = cli("doctor").stdout, cli("doctor", "--json").stdout
    assert f"collector {collector.name} (record, id" in text and "1 run (" in text
    [report] = json.loads(document)["collectors"]
    since = json.loads(run.lines()[0])["time"]
    assert report["waiting"] == {"runs": 1, "bytes": run.path.stat().st_size, "since": since}
    assert report["last_error"]["error"] == "it answers 401"
    stored = "".join(f"{path}{path.read_text()}" for path in env.state.glob("delivery/*/*"))
    assert "fake-" not in stored + text + document + failed.stdout + failed.stderr
    configure(collector.url, headers='{ Authorization = "fake-new" }')
    assert "nothing waits" in ok(cli("doctor", "--deliver"))
    assert collector.lines(run) == run.lines() and not collector.lines(before)


def test_a_backlog_over_the_limit_is_cut_only_if_it_cannot_be_delivered(env):
    collector = Otlp(env)
    configure(collector.url, "backlog = 1")
    delivered = waiting_run(collector.url)
    ok(cli("doctor", "--deliver"))
    collector.status, lost = 503, waiting_run(collector.url)
    result = cli("doctor", "--deliver")
    assert result.returncode == 1 and "gave up sending 1 run" in result.stderr
    assert lost.id in ok(cli("doctor", "--deliver")) and collector.lines(delivered) == delivered.lines()


def test_the_backlog_of_a_collector_that_is_not_configured_can_be_sent_or_dropped(env, system_policy):
    collector = Otlp(env)
    sent, queued = waiting_run(collector.url), backlog_of(collector.url)
    result = cli("doctor", "--deliver")
    assert result.returncode == 1 and f"--drop-backlog {queued.id}" in result.stdout
    setting = f'audit.forward = ["{collector.url}"]'
    ok(cli("doctor", "--deliver", "--config", put(env.root / "other.toml", setting)))
    assert collector.lines(sent) == sent.lines()
    dropped = waiting_run(collector.url)
    system_policy(setting)
    for id in ("../runs", "", queued.id):
        assert cli("doctor", "--drop-backlog", id).returncode == 125
    assert waiting(queued) == [dropped.id]
    system_policy("")
    assert "1 run will not be sent" in ok(cli("doctor", "--drop-backlog", queued.id))
    assert "nothing waits" in ok(cli("doctor", "--deliver")) and dropped.path.exists()

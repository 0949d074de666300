from support.env import ok, put
from support.records import Run, cli


def test_a_report_is_not_written_to_a_symlink_or_over_an_audit_log(env):
    run, target = Run().end(), put(env.home / "target", "before")
    (link := env.work / "link.html").symlink_to(target)
    lines = run.lines()
    assert [cli("report", "-o", path).returncode for path in (link, run.path)] == [125, 125]
    assert (target.read_text(), run.lines()) == ("before", lines)
    ok(cli("report", "-o", target))
    assert "<title>" in target.read_text()

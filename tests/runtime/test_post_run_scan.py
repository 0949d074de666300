from sandbox.filesystem.quarantine import QuarantineResult
from sandbox.runtime.post_run_scan import messages


def test_every_kind_of_finding_is_reported():
    assert list(messages(QuarantineResult(), "/w")) == []
    result = QuarantineResult(
        {"/w/moved": "/q/1"}, ["/w/.envrc"], ["/w/stuck"], {"/w/a": True, "/w/b": False}
    )
    moved, stuck, restored, lost, new = messages(result, "/w")
    assert "moved\nthey are in /q" in moved and "could not quarantine stuck" in stuck and "made .envrc" in new
    assert restored.endswith(": a\nthey were put back") and ": b\nput them back" in lost

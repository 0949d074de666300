from types import SimpleNamespace

from sandbox.runtime.post_run_scan import messages


def test_every_kind_of_finding_is_reported():
    assert list(messages(SimpleNamespace(quarantined={}, stuck=[], reported=[]), "/w")) == []
    result = SimpleNamespace(quarantined={"/w/moved": "/q/1"}, stuck=["/w/stuck"], reported=["/w/.envrc"])
    moved, stuck, new = messages(result, "/w")
    assert "moved\nit is in /q" in moved and "could not quarantine stuck" in stuck and "made .envrc" in new

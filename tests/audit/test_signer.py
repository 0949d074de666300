from pathlib import Path

import pytest
from support.records import Run

from sandbox.audit import signer
from sandbox.util.errors import SandboxError


def test_a_run_that_loses_the_race_for_the_key_takes_the_winners(monkeypatch):
    winner = signer.Signer().public
    monkeypatch.setattr(Path, "exists", lambda path: False)
    assert signer.Signer().public == winner


def test_nothing_runs_with_a_damaged_key():
    Run().end()
    signer.key_path().write_bytes(b"")
    with pytest.raises(SandboxError, match="damaged"):
        Run()


def test_a_key_of_another_type_or_length_is_damaged():
    signer.Signer()
    content = signer.key_path().read_bytes()
    for damaged in (b"x" + content[1:], content[:-1]):
        signer.key_path().write_bytes(damaged)
        with pytest.raises(SandboxError, match="damaged"):
            signer.Signer()

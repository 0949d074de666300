import pytest
from support.env import ok, put, sandbox_writing
from support.origins import signer

from sandbox import Policy, Sandbox
from sandbox.egress import ca_bundle
from sandbox.util.errors import PolicyError


def test_only_the_certificates_of_a_pem_file_are_read(env, tmp_path):
    path = put(tmp_path / "both.pem", f"a comment\n{signer().key}{signer().certificate}")
    assert ca_bundle.certificates_in(path, path.read_bytes()) == signer().certificate
    assert ca_bundle.from_environment({"SSL_CERT_FILE": str(path)}) == signer().certificate


def test_a_file_without_whole_certificates_is_an_error(tmp_path):
    lines = signer().certificate.splitlines(keepends=True)
    cases = [
        (signer().key, "holds no certificate"),
        ("".join(lines[:3] + lines[4:]), "cut short"),
        (signer().key.replace("PRIVATE KEY", "CERTIFICATE"), "cut short or altered"),
    ]
    for text, message in cases:
        with pytest.raises(PolicyError, match=message):
            ca_bundle.certificates_in(tmp_path / "ca.pem", text.encode())


def test_a_ca_that_a_sandbox_could_have_added_is_not_used(env, capsys):
    with sandbox_writing(env.work):
        path = put(env.work / "ca.pem", signer().certificate)
    named = Policy(network={"upstream_ca": "ca.pem"})
    assert ca_bundle.from_environment({"SSL_CERT_FILE": str(path)}) == ""
    assert f"sandbox trust {path}" in capsys.readouterr().err
    with pytest.raises(PolicyError, match="changed while a sandbox could write it"):
        Sandbox(named)
    ok(env.cli("trust", path))
    assert ca_bundle.from_environment({"SSL_CERT_FILE": str(path)}) == signer().certificate
    Sandbox(named).close()

from cryptography import x509
from cryptography.x509.oid import ExtendedKeyUsageOID

from sandbox.egress import ca


def extensions(pem):
    return {
        type(found.value): found.value for found in x509.load_pem_x509_certificate(pem.encode()).extensions
    }


def test_a_runs_ca_has_its_own_key_and_can_only_sign_leaf_certificates():
    first, second = ca.create("run"), ca.create("run")
    assert first.key != second.key
    constraints, usage = (
        extensions(first.certificate)[kind] for kind in (x509.BasicConstraints, x509.KeyUsage)
    )
    assert (constraints.ca, constraints.path_length) == (True, 0)
    assert usage.key_cert_sign and not (
        usage.digital_signature or usage.key_encipherment or usage.key_agreement
    )


def test_an_issued_certificate_is_for_one_server_and_has_its_own_key():
    certificate, key = ca.issue(signer := ca.create("run"), "a.test")
    found = extensions(certificate)
    assert list(found[x509.SubjectAlternativeName]) == [x509.DNSName("a.test")]
    assert list(found[x509.ExtendedKeyUsage]) == [ExtendedKeyUsageOID.SERVER_AUTH]
    assert x509.BasicConstraints not in found and key != signer.key

"""The run's CA, which signs the certificates for TLS interception.

Its key exists only in the memory of the launcher and the proxy.
"""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from sandbox.egress.settings import CertificateAuthority
from sandbox.policy import hostnames

_PEM = serialization.Encoding.PEM


def create(run: str) -> CertificateAuthority:
    key = ec.generate_private_key(ec.SECP256R1())
    name = _name(f"sandbox run {run}")
    only_signs_certificates = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    certificate = (
        _builder(name, name, key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(only_signs_certificates, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    return CertificateAuthority(certificate.public_bytes(_PEM).decode(), _key_pem(key))


def issue(ca: CertificateAuthority, host: str) -> tuple[str, str]:
    """A server's certificate for `host` and its key, in PEM."""
    signer = serialization.load_pem_private_key(ca.key.encode(), None)
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    issuer = x509.load_pem_x509_certificate(ca.certificate.encode()).subject
    key = ec.generate_private_key(ec.SECP256R1())
    # A client that connects straight to loopback need not say by which of these names it knows the server.
    names = sorted(hostnames.LOCALHOST) if host == "localhost" else [host]
    subjects = [
        x509.IPAddress(ip_address(name)) if hostnames.is_address(name) else x509.DNSName(name)
        for name in names
    ]
    certificate = (
        _builder(_name(host[-64:]), issuer, key)
        .add_extension(x509.SubjectAlternativeName(subjects), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False)
        .sign(signer, hashes.SHA256())
    )
    return certificate.public_bytes(_PEM).decode(), _key_pem(key)


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    not_before, not_after = now - timedelta(days=2), now + timedelta(days=365)
    return x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), not_before, not_after
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def _key_pem(key: ec.EllipticCurvePrivateKey) -> str:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode()

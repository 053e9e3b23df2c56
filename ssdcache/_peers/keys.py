"""A node's key for one job. It lives in the node server's memory alone, and ends with it."""

import datetime
import secrets
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_CLOCK_SKEW, _LONGEST_JOB = datetime.timedelta(days=1), datetime.timedelta(days=366)


class Key(NamedTuple):
    name: str  #: what the certificate calls the node
    private: bytes
    certificate: bytes  #: self-signed, for both ends of a connection

    @classmethod
    def new(cls) -> "Key":
        name, key = f"node-{secrets.token_hex(8)}", ec.generate_private_key(ec.SECP256R1())
        subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
        now, pem = datetime.datetime.now(datetime.timezone.utc), serialization.Encoding.PEM
        certificate = (
            x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
            .not_valid_before(now - _CLOCK_SKEW)
            .not_valid_after(now + _LONGEST_JOB)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .sign(key, hashes.SHA256())
        )
        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        return cls(name, key.private_bytes(pem, *plain), certificate.public_bytes(pem))

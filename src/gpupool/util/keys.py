"""Generates a stack's SSH keys and its TLS key."""

from __future__ import annotations

import datetime
import hmac

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat


def ssh_key(seed: str, holder: str) -> tuple[str, str]:
    """Derive a holder's SSH key from a secret seed. Return its private and public half, as OpenSSH writes them."""
    key = ed25519.Ed25519PrivateKey.from_private_bytes(hmac.digest(seed.encode(), holder.encode(), "sha256"))
    private = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
    return private.decode(), key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


def new_link_key() -> str:
    """Generate a TLS key and its self-signed certificate, as PEM. Nodes trust whoever holds it, and nobody else."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "gpupool")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        # The key lives as long as its stack, whatever a node's clock says.
        not_valid_before=datetime.datetime(1970, 1, 2),
        not_valid_after=datetime.datetime(9999, 1, 1),
    ).sign(key, hashes.SHA256())
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return (private + certificate.public_bytes(Encoding.PEM)).decode()

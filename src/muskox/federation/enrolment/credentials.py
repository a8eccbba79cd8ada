"""Keys, signatures and certificates. The coordinator is a CA, which its invitations name."""

import ipaddress
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes

from muskox.errors import MuskoxError

Key = ec.EllipticCurvePrivateKey
SYSTEM = "system"  # in place of a CA's certificate: those that the machine trusts
AUTHORITY_DAYS, SERVER_DAYS = 3653, 90
_CLOCK_ERROR = timedelta(days=2)
_NAME = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "muskox coordinator")])
_SIGNING = ec.ECDSA(hashes.SHA256())


def new_key() -> Key:
    return ec.generate_private_key(ec.SECP256R1())


def private_text(key: Key) -> str:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    ).decode()


def public_text(key: Key) -> str:
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    return key.public_key().public_bytes(serialization.Encoding.PEM, form).decode()


def read_key(text: str) -> Key:
    key = serialization.load_pem_private_key(text.encode(), None)
    if not isinstance(key, Key):
        raise ValueError("not an elliptic-curve key")
    return key


def read_key_file(path: Path) -> Key:
    try:
        return read_key(path.read_text("ascii"))
    except (OSError, ValueError, TypeError, UnsupportedAlgorithm):
        raise MuskoxError(f"Cannot read a key from {path}. Restore it from a copy.") from None


def sign(key: Key, text: bytes) -> str:
    return key.sign(text, _SIGNING).hex()


def has_signed(public: str, text: bytes, signature: str) -> bool:
    try:
        key = serialization.load_pem_public_key(public.encode())
        if isinstance(key, ec.EllipticCurvePublicKey):
            key.verify(bytes.fromhex(signature), text, _SIGNING)
            return True
    except (ValueError, InvalidSignature, UnsupportedAlgorithm):
        pass
    return False


def issue_authority(key: Key) -> str:
    return _issue(key.public_key(), key, _from_now(AUTHORITY_DAYS))


def issue_server(authority: Key, host: str) -> str:
    """A new key and its certificate."""
    try:
        name: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        name = x509.DNSName(host.rstrip("."))
    key = new_key()
    return private_text(key) + _issue(key.public_key(), authority, _from_now(SERVER_DAYS), name)


def trust(authority: str, ca: str) -> ssl.SSLContext:
    """What a site accepts: the coordinator's own CA. With a firm's, the address must match."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = bool(ca)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # a firm may give its issuing CA
    # An anchor is only a name and a key. Earlier releases' certificates lack the mark of a CA.
    found = x509.load_pem_x509_certificate(authority.encode("ascii"))
    anchor = _issue(found.public_key(), new_key(), found.not_valid_after_utc)
    context.load_verify_locations(cadata=anchor + ca.removeprefix(SYSTEM))
    if ca == SYSTEM:
        context.load_default_certs()
    return context


def read_ca(typed: str) -> str:
    """The certificates in a file, and nothing else that is in it, such as a key."""
    if typed in {"", SYSTEM}:
        return typed
    try:
        content = Path(typed).expanduser().read_bytes()
        is_text = b"-----BEGIN" in content
        der = [] if is_text else [x509.load_der_x509_certificate(content)]
        found = der or x509.load_pem_x509_certificates(content)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it holds no certificate"
        raise MuskoxError(
            f"Cannot use {typed}: {reason}. Give a CA's certificate in PEM or DER, or '{SYSTEM}'."
        ) from None
    return "".join(each.public_bytes(serialization.Encoding.PEM).decode() for each in found)


def _from_now(days: int) -> datetime:
    return datetime.now(UTC) + timedelta(days=days)


def _issue(
    public: CertificatePublicKeyTypes,
    signer: Key,
    end: datetime,
    host: x509.GeneralName | None = None,
) -> str:
    server = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "muskox server")])
    built = x509.CertificateBuilder(
        issuer_name=_NAME,
        subject_name=server if host else _NAME,
        public_key=public,
        serial_number=x509.random_serial_number(),
        not_valid_before=min(datetime.now(UTC), end) - _CLOCK_ERROR,
        not_valid_after=end,
    ).add_extension(x509.BasicConstraints(ca=not host, path_length=None), critical=True)
    if host:
        built = built.add_extension(x509.SubjectAlternativeName([host]), critical=False)
    return built.sign(signer, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()

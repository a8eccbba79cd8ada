"""The building blocks of Bonawitz et al. (2017), from `cryptography`.

Keys and shares are hex text, as they travel and are stored.
"""

import hashlib
import json
import math
import secrets
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

import numpy as np
from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from muskox.state import Tensors

Mask = tuple[bytes, bool]  # a key, and whether its stream is added or subtracted

_BLOCK = 16  # bytes
_PRIME = 2**256 - 189  # of Shamir's field. The libraries' fields take minutes for 256 sites
_AT_ONCE = 2**18  # bytes of a mask, which then stay in the cache


def new_secret() -> str:
    """It serves as a seed, or as the private half of either kind of key."""
    return secrets.token_hex(32)


def fingerprint(*keys: str) -> str:
    """160 bits, in groups that can be read out."""
    digits = hashlib.sha256("".join(sorted(keys)).encode()).hexdigest()[:40]
    return "-".join(digits[at : at + 5] for at in range(0, len(digits), 5))


def statement(*parts: object) -> bytes:
    return json.dumps(["muskox", *parts]).encode()


def public_identity(secret: str) -> str:
    key = Ed25519PrivateKey.from_private_bytes(bytes.fromhex(secret))
    return key.public_key().public_bytes_raw().hex()


def sign(secret: str, message: bytes) -> str:
    return Ed25519PrivateKey.from_private_bytes(bytes.fromhex(secret)).sign(message).hex()


def is_signed(identity: str, signature: str, message: bytes) -> bool:
    try:
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(identity))
        key.verify(bytes.fromhex(signature), message)
    except (InvalidSignature, ValueError):
        return False
    return True


def public_key(secret: str) -> str:
    key = X25519PrivateKey.from_private_bytes(bytes.fromhex(secret))
    return key.public_key().public_bytes_raw().hex()


def derive_key(material: bytes, *purpose: str) -> bytes:
    return HKDF(hashes.SHA256(), 32, salt=None, info=statement(*purpose)).derive(material)


def agree_key(secret: str, public: str, *purpose: str) -> bytes:
    key = X25519PrivateKey.from_private_bytes(bytes.fromhex(secret))
    shared = key.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(public)))
    return derive_key(shared, *purpose)


def seal(key: bytes, content: str) -> str:
    nonce = secrets.token_bytes(12)
    return (nonce + AESGCM(key).encrypt(nonce, bytes.fromhex(content), None)).hex()


def unseal(key: bytes, box: str) -> str:
    """It raises a ValueError if the box is not sound."""
    try:
        return AESGCM(key).decrypt(bytes.fromhex(box[:24]), bytes.fromhex(box[24:]), None).hex()
    except InvalidTag:
        raise ValueError from None


def share(polynomial: Sequence[str], number: int) -> str:
    """Shamir's share of the first coefficient, for the holder with this number, from 1."""
    value = 0
    for coefficient in reversed(polynomial):
        value = (value * number + int(coefficient, 16)) % _PRIME
    return f"{value:064x}"


def combine(shares: Mapping[int, str]) -> str:
    terms = zip(_weigh_holders(*shares), shares.values(), strict=True)
    return f"{sum(weight * int(each, 16) for weight, each in terms) % _PRIME:064x}"


@lru_cache(maxsize=16)
def _weigh_holders(*numbers: int) -> list[int]:
    """Lagrange's weights, at 0."""
    return [
        math.prod(numbers) * pow(n * math.prod(m - n for m in numbers if m != n), -1, _PRIME)
        for n in numbers
    ]


def apply_masks(words: Tensors, masks: Iterable[Mask]) -> None:
    """Adds or subtracts each key's stream of AES in counter mode, in place."""
    zeros, buffer = memoryview(bytes(_AT_ONCE)), bytearray(_AT_ONCE + _BLOCK)
    for key, is_added in masks:
        stream = Cipher(algorithms.AES(key), modes.CTR(bytes(_BLOCK))).encryptor()
        for values in (words[name].view(-1).numpy() for name in sorted(words)):
            step, kind = _AT_ONCE // values.itemsize, values.dtype.newbyteorder("<")
            for at in range(0, len(values), step):
                part = values[at : at + step]
                stream.update_into(zeros[: part.nbytes], buffer)
                mask = np.frombuffer(buffer, kind, len(part))
                (np.add if is_added else np.subtract)(part, mask, out=part)

"""The building blocks of Bonawitz et al. (2017), from `cryptography` and PyCryptodome.

Keys and shares are hex text, as they travel and are stored.
"""

import hashlib
import json
import secrets
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from torch import Tensor

Mask = tuple[bytes, bool]  # a key, and whether its stream is added or subtracted

_BLOCK = 16  # bytes, of an element of Shamir's field
_AT_ONCE = 2**18  # bytes of a mask, which then stay in the cache


def new_secret() -> str:
    """It serves as a seed, or as the private half of either kind of key."""
    return secrets.token_hex(32)


def threshold(min_sites: int, peers: int) -> int:
    """A majority, so that no two sets of sites can each unmask a sum."""
    return max(min_sites, peers // 2 + 1)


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


def exchange_keys(secret: str, public: bytes) -> bytes:
    key = X25519PrivateKey.from_private_bytes(bytes.fromhex(secret))
    return key.exchange(X25519PublicKey.from_public_bytes(public))


def derive_key(material: bytes, *purpose: str) -> bytes:
    return HKDF(hashes.SHA256(), 32, salt=None, info=statement(*purpose)).derive(material)


def agree_key(secret: str, public: str, *purpose: str) -> bytes:
    return derive_key(exchange_keys(secret, bytes.fromhex(public)), *purpose)


def seal(key: bytes, text: str) -> str:
    nonce = secrets.token_bytes(12)
    return (nonce + AESGCM(key).encrypt(nonce, bytes.fromhex(text), None)).hex()


def unseal(key: bytes, box: str) -> str:
    content = bytes.fromhex(box)
    return AESGCM(key).decrypt(content[:12], content[12:], None).hex()


def split(secret: str, needed: int, holders: int) -> list[str]:
    """Shamir's shares. The first holder has the number 1."""
    whole = bytes.fromhex(secret)
    blocks = [Shamir.split(needed, holders, whole[n : n + _BLOCK], False) for n in (0, _BLOCK)]
    return [(first + second).hex() for (_, first), (_, second) in zip(*blocks, strict=True)]


def combine(shares: Mapping[int, str]) -> str:
    held = [(number, bytes.fromhex(share)) for number, share in shares.items()]
    blocks = ([(number, share[n : n + _BLOCK]) for number, share in held] for n in (0, _BLOCK))
    return b"".join(Shamir.combine(block, False) for block in blocks).hex()


def pair_masks(own: str, secret: str, others: Mapping[str, str]) -> list[Mask]:
    """One for each other site, which adds what this one subtracts."""
    return [(agree_key(secret, public, "mask"), own < peer) for peer, public in others.items()]


def apply_masks(words: Sequence[Tensor], masks: Iterable[Mask]) -> None:
    """Adds or subtracts each key's stream of AES in counter mode, in place."""
    zeros, buffer = memoryview(bytes(_AT_ONCE)), bytearray(_AT_ONCE + _BLOCK)
    for key, is_added in masks:
        stream = Cipher(algorithms.AES(key), modes.CTR(bytes(_BLOCK))).encryptor()
        for values in (each.numpy() for each in words):
            step, kind = _AT_ONCE // values.itemsize, values.dtype.newbyteorder("<")
            for at in range(0, len(values), step):
                part = values[at : at + step]
                stream.update_into(zeros[: part.nbytes], buffer)
                mask = np.frombuffer(buffer, kind, len(part))
                (np.add if is_added else np.subtract)(part, mask, out=part)

"""Whether sites have a class in common, without their names: Diffie-Hellman set intersection.

Each site blinds its classes with a secret, and then the others' blinded classes. Blinding commutes,
so a name that two sites have comes out the same for that pair (Huberman, Franklin and Hogg, 1999).
"""

import hashlib
from collections.abc import Iterable, Mapping

from muskox.data.class_names import fold_case
from muskox.privacy.secure_aggregation import primitives

POINT = 32  # bytes


def _secret(identity_secret: str, salt: str) -> str:
    """A site that restarts between the two steps finds the same again."""
    return primitives.derive_key(bytes.fromhex(identity_secret), "classes", salt).hex()


def blind(identity_secret: str, salt: str, classes: Iterable[str]) -> list[str]:
    secret = _secret(identity_secret, salt)
    points = (hashlib.sha256(primitives.statement(salt, fold_case(n))).digest() for n in classes)
    return sorted({primitives.exchange_keys(secret, point).hex() for point in points})


def blind_again(identity_secret: str, salt: str, points: bytes) -> bytes:
    secret = _secret(identity_secret, salt)
    each = (points[at : at + POINT] for at in range(0, len(points), POINT))
    return b"".join(primitives.exchange_keys(secret, point) for point in each)


def find_isolated(counts: Mapping[str, int], replies: Mapping[str, bytes]) -> list[str]:
    """The sites that share no class. A reply has all sites' points, in the order of `counts`."""
    spans, at = {}, 0
    for site, count in counts.items():
        spans[site] = range(at, (at := at + count * POINT), POINT)

    def twice(owner: str, by: str) -> set[bytes]:
        return {replies[by][at : at + POINT] for at in spans[owner]}

    def shares_any(site: str) -> bool:
        return any(twice(site, other) & twice(other, site) for other in replies if other != site)

    return [site for site in replies if len(replies) > 1 and not shares_any(site)]


def is_point(text: str) -> bool:
    """X25519 refuses a few, which would stop every site that was given one."""
    try:
        return bool(primitives.exchange_keys("01" * POINT, bytes.fromhex(text)))
    except ValueError:
        return False

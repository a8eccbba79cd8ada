"""Parts of a masked sum that open only if several sites have them: a class's row, or its name.

The founders derive a polynomial for each such part from a key that the coordinator lacks. A site
that has the part encrypts it under the polynomial's secret, and adds one share of that, as in STAR
(Davidson et al., 2022). It writes at a seat of its own, which the sum does not tie to the site.

Founders know each other's seats. So for its names a site draws a secret one, which stands for three
rows of a table that can be taken apart again (Goodrich and Mitzenmacher, 2011).
"""

import random
import secrets
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from muskox.privacy.secure_aggregation import ROWS, primitives
from muskox.state import Tensors

SEATS = "seats"  # among a site's words
_NAME_WORDS = 139  # a tag, a share, a code, and a sealed name of up to 255 characters
_TAG, _SHARE, _CODE, _NAME = 16, 32, 12, 1024  # bytes


@dataclass(frozen=True)
class Seat:
    key: bytes
    number: int  # from 1

    def lock(self, part: str, needed: int) -> tuple[str, bytes]:
        """That part's secret, and this seat's share of it."""
        polynomial = [primitives.derive_key(self.key, part, str(n)).hex() for n in range(needed)]
        return polynomial[0], bytes.fromhex(primitives.share(polynomial, self.number))


def take_seat(parts: Mapping[str, str], own: str) -> Seat:
    """`parts` are each founder's part of the key."""
    key = primitives.derive_key(primitives.statement(parts))
    order = sorted(parts, key=lambda peer: primitives.derive_key(key, peer))
    return Seat(key, order.index(own) + 1)


def make_seats(rows: Tensor, seats: int) -> Tensors:
    return {SEATS: torch.zeros(seats, len(rows), _SHARE // 8, dtype=torch.long)}


def lock_rows(words: Tensors, seat: Seat | None, seats: int, needed: int) -> None:
    """In place. A site without a seat adds nothing."""
    rows = words[ROWS].mul_(seat is not None)
    words |= make_seats(rows, seats)
    for row in rows.any(1).nonzero()[:, 0].tolist():
        assert seat is not None
        secret, share = seat.lock(f"row {row}", needed)
        words[SEATS][seat.number - 1, row] = _to_words(share)
        primitives.apply_masks({"": rows[row]}, [(_row_key(secret, seat.number), True)])


def unlock_rows(words: Tensors, needed: int) -> None:
    """In place, on the sum. A row that too few have added to becomes zeros."""
    for row, seats in zip(words[ROWS], words.pop(SEATS).unbind(1), strict=True):
        shares = {n: _to_bytes(each).hex() for n, each in enumerate(seats, 1) if each.any()}
        if len(shares) < needed:
            row.zero_()
            continue
        secret = primitives.combine(dict([*shares.items()][:needed]))
        primitives.apply_masks({"": row}, [(_row_key(secret, n), False) for n in shares])


def make_table(seats: int, room: int) -> Tensor:
    """A row has how many sites wrote to it, their seats, and their cells. Few sites collide."""
    rows = 3 * (seats // 2 + max(3, 256 // room))
    return torch.zeros(rows, 2 + room * _NAME_WORDS, dtype=torch.long)


def _find_rows(number: int, table: Tensor) -> list[int]:
    third, draws = len(table) // 3, random.Random(number)
    return [part * third + draws.randrange(third) for part in range(3)]


def lock_names(names: Mapping[str, tuple[str, str]], seat: Seat, seats: int, room: int) -> Tensor:
    """Each name comes with a code, and goes by what all its spellings have in common."""
    table, seat, cells = make_table(seats, room), Seat(seat.key, 1 + secrets.randbits(62)), []
    for outline, (name, code) in names.items():
        secret, share = seat.lock(f"name {outline}", 2)
        tag = primitives.derive_key(bytes.fromhex(secret), "tag")[:_TAG]
        sealed = primitives.seal(bytes.fromhex(secret), name.encode().ljust(_NAME, b"\0").hex())
        cells.append(tag + share + code.encode().ljust(_CODE, b"\0") + bytes.fromhex(sealed))
    row = torch.cat([torch.tensor([1, seat.number]), *map(_to_words, sorted(cells))])
    table[_find_rows(seat.number, table), : len(row)] = row
    return table


def _take_apart(table: Tensor) -> dict[int, list[bytes]]:
    """Each seat's cells. It empties the table."""
    seats: dict[int, list[bytes]] = {}
    while len(seats) < len(table) and len(alone := (table[:, 0] == 1).nonzero()):
        if (number := int((row := table[alone[0, 0]].clone())[1])) in seats:
            break
        seats[number] = [_to_bytes(cell) for cell in row[2:].view(-1, _NAME_WORDS) if cell.any()]
        table[_find_rows(number, table)] -= row
    if table.any():
        raise ValueError("seats have collided")
    return seats


def unlock_names(table: Tensor) -> list[tuple[list[str], list[str]]]:
    """For each seat: its names that another seat has too, and the codes of its others."""
    seats = _take_apart(table)
    shares: dict[bytes, dict[int, str]] = defaultdict(dict)
    for number, cells in seats.items():
        for cell in cells:
            shares[cell[:_TAG]][number] = cell[_TAG : _TAG + _SHARE].hex()
    found: list[tuple[list[str], list[str]]] = [([], []) for _ in seats]
    for (names, codes), cells in zip(found, seats.values(), strict=True):
        for cell in cells:
            held, rest = [*shares[cell[:_TAG]].items()][:2], cell[_TAG + _SHARE :]
            if len(held) == 2:
                secret = bytes.fromhex(primitives.combine(dict(held)))
                name = primitives.unseal(secret, rest[_CODE:].hex())
                names.append(bytes.fromhex(name).rstrip(b"\0").decode())
            elif code := rest[:_CODE].rstrip(b"\0").decode():
                codes.append(code)
    return found


def _row_key(secret: str, seat: int) -> bytes:
    return primitives.derive_key(bytes.fromhex(secret), "row", str(seat))


def _to_words(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.long)


def _to_bytes(words: Tensor) -> bytes:
    return words.numpy().tobytes()

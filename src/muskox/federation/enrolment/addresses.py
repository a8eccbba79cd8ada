"""Addresses and the names of sites, as people type them."""

import ipaddress
import re
import unicodedata
from dataclasses import dataclass

from muskox.errors import MuskoxError

PORT = 9092
_LONGEST_NAME = 48
_HOST = re.compile(r"[a-z0-9_]([a-z0-9_-]{0,62})(\.[a-z0-9_][a-z0-9_-]{0,62})*\.?")


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        number = _number(self.host)
        return number.is_loopback if number else self.host == "localhost"

    @property
    def listening(self) -> "Address":
        """Where to listen for it. A public name is often a router's, and not this machine's."""
        if self.is_loopback:
            return self
        return Address("::" if ":" in self.host else "0.0.0.0", self.port)

    @property
    def is_everywhere(self) -> bool:
        number = _number(self.host)
        return number is not None and number.is_unspecified


def address(typed: str) -> Address:
    text = typed.strip().lower().removeprefix("https://").rstrip("/")
    usual = 443 if "://" in typed else PORT
    if _number(text):
        return Address(text, usual)
    if found := re.fullmatch(r"(?:\[(.+)\]|([^:]+))(?::([0-9]{1,5}))?", text):
        host, port = found[1] or found[2], int(found[3] or usual)
        if (_number(host) or (found[2] and _HOST.fullmatch(host))) and 0 < port < 2**16:
            return Address(host, port)
    raise MuskoxError(
        f"'{typed}' is not an address. Give HOST or HOST:PORT, such as coordinator.example.org or "
        f"192.168.1.20:{PORT}."
    )


def _number(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def site_name(typed: str) -> str:
    """A name in any script that is safe in a file name and on a terminal."""
    name = unicodedata.normalize("NFC", typed.strip())
    if (
        not name[:1].isalnum()
        or len(name) > _LONGEST_NAME
        or any(unicodedata.category(c)[0] not in "LMN" and c not in " ._-'" for c in name)
    ):
        raise MuskoxError(
            f"'{typed}' cannot name a site. Use up to {_LONGEST_NAME} letters, digits, spaces, "
            "dots, dashes and underscores, and start with a letter or digit."
        )
    return name

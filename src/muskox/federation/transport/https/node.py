"""A site's end of the network, which outlasts the coordinator's restarts."""

import math
import secrets
import threading
import time
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import httpx

from muskox.errors import MuskoxError, first_line
from muskox.events import note
from muskox.federation.enrolment import credentials
from muskox.federation.enrolment.invitation import Invitation
from muskox.federation.transport.https import wire
from muskox.federation.transport.interface import PROTOCOL, Packet

_RETRY_SECONDS = 1
_TIMEOUT_SECONDS = wire.HOLD_SECONDS + 30
T = TypeVar("T")


class _RetryError(Exception):
    """The coordinator is there, and the same request is worth another try after `args[0]` s."""


class Node:
    def __init__(self, invitation: Invitation, state: Path) -> None:
        self._invitation, self._key = invitation, invitation.load_key(state)
        self._state, self._session = state, secrets.token_hex(16)
        self._challenge = self._notice = ""
        self._request, self._digest = "", ""
        self._held: bytes | bytearray = b""  # the model that was scored is the next to be trained
        self._unsent: tuple[wire.Part, bytes] | None = None  # the last chunk of a reply
        self._is_connected: bool | None = None
        self._closed = threading.Event()
        self._heart = threading.Thread(target=copy_context().run, args=[self._beat], daemon=True)
        address = invitation.address
        is_direct = address.is_loopback or proxy_bypass(str(address))
        proxy = None if is_direct else getproxies().get("https") or getproxies().get("all")
        self._where = f"{address}, through the proxy" if proxy else str(address)
        try:
            self._client = httpx.Client(
                base_url=f"https://{address}",
                verify=credentials.trust(invitation.certificate, invitation.ca),
                proxy=proxy and (proxy if "://" in proxy else f"http://{proxy}"),
                trust_env=False,
                limits=httpx.Limits(keepalive_expiry=60),
                headers={wire.PROTOCOL_HEADER: str(PROTOCOL), "accept-encoding": "identity"},
            )
        except ImportError:
            raise MuskoxError("The proxy that is set speaks SOCKS: pip install socksio.") from None
        except (ValueError, httpx.InvalidURL):
            raise MuskoxError(
                "Cannot use the proxy that is set. Set HTTPS_PROXY to http://HOST:PORT."
            ) from None

    def receive(self, patience: float = math.inf, reply: Packet | None = None) -> Packet | None:
        if not self._heart.ident:
            self._heart.start()
        if reply:  # it is never given up, so it cannot go with a poll that may be
            self.reply(reply, polls=patience == math.inf)
        with suppress(TimeoutError):
            while not (packet := self._retry(self._poll, patience)):
                pass
            return packet
        return None

    def offer(self, patience: float) -> bytes | None:
        """The run that is on offer. Asking for it does not join."""
        with suppress(TimeoutError):
            return self._retry(partial(self._post, "/offer"), patience)
        return None

    def reply(self, packet: Packet, *, polls: bool = False) -> None:
        """If it `polls` next, the last chunk goes with that."""
        whole = packet.header + packet.tensors
        part = wire.Part(
            request=self._request, header=len(packet.header), tensors=len(packet.tensors)
        )
        for part.at in range(0, len(whole), wire.CHUNK):
            chunk = whole[part.at : part.at + wire.CHUNK]
            if polls and part.at + len(chunk) == len(whole):
                self._unsent = part, chunk
            elif self._retry(partial(self._post, "/reply", part, chunk)) is None:
                return  # if the coordinator still needs the work, it will ask again

    def close(self) -> None:
        self._closed.set()
        if self._heart.ident and self._is_connected and not self._client.is_closed:
            with suppress(httpx.HTTPError, MuskoxError, _RetryError):
                self._post("/leave")
        self._client.close()

    def _poll(self) -> Packet | None:
        last, chunk = self._unsent or (wire.Part(request=self._request), b"")
        last.digest, last.held = self._digest, len(self._held)
        with self._open("/poll", last, chunk) as response:
            self._unsent = None
            if response.status_code == HTTPStatus.NO_CONTENT:
                response.read()  # or its connection would be closed
            if response.status_code != HTTPStatus.OK:
                return None
            part = wire.Part.model_validate_json(response.headers[wire.PART_HEADER])
            header, is_new = bytearray(), part.digest != self._digest
            if is_new and part.tensors:
                self._digest, self._held = part.digest, bytearray()
            for piece in _read(response, part.header + part.tensors - part.held):
                cut = part.header - len(header)
                header += piece[:cut]
                self._held += piece[cut:]  # kept if the link breaks, and the rest is asked for
        if len(header) != part.header or (part.tensors and len(self._held) != part.tensors):
            raise httpx.ReadError("the request was cut short")
        self._request, self._held = part.request, bytes(self._held)
        return Packet(bytes(header), self._held if part.tensors else b"")

    def _post(self, path: str, part: wire.Part | None = None, body: bytes = b"") -> bytes | None:
        with self._open(path, part, body) as response:
            content = b"".join(_read(response, wire.LARGEST_REQUEST))
        return content if response.is_success else None

    @contextmanager
    def _open(
        self, path: str, part: wire.Part | None, body: bytes = b""
    ) -> Iterator[httpx.Response]:
        proof = wire.Proof(
            key=credentials.public_text(self._key),
            token=self._invitation.token,
            session=self._session,
            signature=credentials.sign(self._key, wire.signed_text(self._challenge, self._session)),
        )
        headers = {
            "authorization": wire.SCHEME + b64encode(proof.model_dump_json().encode()).decode()
        }
        headers |= {wire.PART_HEADER: part.model_dump_json()} if part else {}
        # A TLS socket's timeout covers the whole of one write, however well that is going.
        timeout = _TIMEOUT_SECONDS + wire.CHUNK_SECONDS * len(body) / wire.CHUNK
        with self._client.stream(
            "POST", path, headers=headers, content=body, timeout=timeout
        ) as response:
            self._check(response)
            yield response

    def _check(self, response: httpx.Response) -> None:
        status, site = response.status_code, self._invitation.site
        if (theirs := response.headers.get(wire.PROTOCOL_HEADER)) is None:
            if status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
                raise MuskoxError(
                    "A proxy refused this site's update as too large. Have it allow requests of "
                    f"{wire.CHUNK >> 20} MiB."
                )
            raise httpx.ProxyError(f"another server answered {status} {response.reason_phrase}")
        signed, self._challenge = self._challenge, response.headers.get(wire.CHALLENGE_HEADER, "")
        if status == wire.UNSIGNED and signed != self._challenge:
            raise _RetryError(0)
        if theirs != str(PROTOCOL):
            raise MuskoxError(
                f"The coordinator speaks protocol {theirs}, and this site's muskox speaks "
                f"{PROTOCOL}. Upgrade the one with the lower number."
            )
        if status == wire.NOT_INVITED:
            raise MuskoxError(self._invitation.explain_refusal())
        if status == wire.USED:
            raise MuskoxError(
                f"The invitation of {site} was used with another key than the one in "
                f"{self._state}. If that was you, give --state the folder that you used then. If "
                "not, have the coordinator revoke the site and invite it again."
            )
        if status == wire.REPLACED:
            raise MuskoxError(
                f"Another process has joined as {site}, and takes this one's place. Each site "
                "needs an invitation of its own."
            )
        if response.is_error and status != wire.UNWANTED:
            raise _RetryError(_RETRY_SECONDS)
        shown, self._notice = self._notice, response.headers.get(wire.NOTICE_HEADER, self._notice)
        was_connected, self._is_connected = self._is_connected, True
        if not was_connected:
            note(f"Connected to the coordinator at {self._where}.")
        if self._notice not in {shown, ""}:
            note(f"Coordinator: {unquote(self._notice)}")

    def _retry(self, attempt: Callable[[], T], patience: float = math.inf) -> T:
        started = time.monotonic()
        while True:
            try:
                return attempt()
            except _RetryError as error:
                time.sleep(error.args[0])
            except httpx.TransportError as error:
                self._note_unreachable(first_line(error).rpartition("] ")[2] or "it timed out")
                time.sleep(_RETRY_SECONDS)
            if time.monotonic() - started > patience:
                raise TimeoutError

    def _note_unreachable(self, reason: str) -> None:
        if "certificate verify failed: " in reason:
            reason = reason.partition(": ")[2].partition(" (_ssl")[0].rstrip(".")
            remedy = (
                "Check this machine's clock, and have the coordinator renew its certificate."
                if "expired" in reason or "not yet valid" in reason
                else "Check the address, and that muskox is up to date there. If a proxy opens "
                "TLS on the way, give --ca the certificate of its CA."
            )
            raise MuskoxError(
                f"The server at {self._invitation.address} has not shown that it is the "
                f"coordinator that wrote this invitation ({reason}). {remedy}"
            )
        if self._is_connected is not False:
            note(f"Cannot reach the coordinator at {self._where} ({reason}). Waiting.")
        self._is_connected = False

    def _beat(self) -> None:
        while not self._closed.wait(wire.HEARTBEAT_SECONDS):
            # The main thread meets the same trouble, and acts on it.
            with suppress(httpx.HTTPError, MuskoxError, RuntimeError, _RetryError):
                self._post("/heartbeat")


def _read(response: httpx.Response, size: int) -> Iterator[bytes]:
    for piece in response.iter_raw():
        if size > wire.LARGEST_REQUEST or response.num_bytes_downloaded > size:
            raise MuskoxError(
                f"The coordinator sent more than the {wire.LARGEST_REQUEST >> 30} GiB that a "
                "request may have, or than it announced. Tell its owner."
            )
        yield piece

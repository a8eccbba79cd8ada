"""What the two ends say in HTTP. Each request is a signed POST, from a site.

/reply      carries one chunk of the reply
/poll       waits for a request, and brings its header and the tensors that the site lacks. It may
            carry the reply's last chunk, so that a request and its reply take one round trip
/heartbeat  shows that a busy site is alive
/leave      ends the site's session
/offer      brings the run that is on offer, and neither joins nor uses up the invitation
"""

from http import HTTPStatus

from pydantic import BaseModel, NonNegativeInt

CHUNK = 2**22
CHUNK_SECONDS = 300  # that a chunk may take to cross, which allows for 0.12 Mbit/s
HEARTBEAT_SECONDS = 2
HOLD_SECONDS = 10  # a poll ends before any proxy would take it for dead
LARGEST_REQUEST = 2**32

PROTOCOL_HEADER = "muskox-protocol"  # an answer without it is a proxy's
CHALLENGE_HEADER = "muskox-challenge"
NOTICE_HEADER = "muskox-notice"
PART_HEADER = "muskox-part"
SCHEME = "Muskox "  # of the Authorization header, which proxies keep out of their logs

UNSIGNED = HTTPStatus.UNAUTHORIZED  # as it is after each start of the coordinator
NOT_INVITED = HTTPStatus.FORBIDDEN
USED = HTTPStatus.GONE
REPLACED = HTTPStatus.CONFLICT
UNWANTED = HTTPStatus.UNPROCESSABLE_ENTITY
WRONG_PROTOCOL = HTTPStatus.UPGRADE_REQUIRED
NOT_READY = HTTPStatus.SERVICE_UNAVAILABLE
TOO_FAST = HTTPStatus.TOO_MANY_REQUESTS


class Proof(BaseModel):
    """Who asks. It signs the coordinator's challenge and not the time, so clocks may differ."""

    key: str
    token: str  # the invitation's, which counts until a key is enrolled
    session: str
    signature: str


class Part(BaseModel):
    """Where a body belongs."""

    request: str = ""
    header: NonNegativeInt = 0  # the packet's sizes, in bytes
    tensors: NonNegativeInt = 0
    at: NonNegativeInt = 0
    digest: str = ""  # of a request's tensors
    held: NonNegativeInt = 0  # the bytes of those that the site has already


def signed_text(challenge: str, session: str) -> bytes:
    return f"muskox link {challenge} {session}".encode()

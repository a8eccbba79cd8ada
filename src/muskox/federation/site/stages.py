"""A site's replies at the stages of a masked sum."""

from muskox.documents import digest
from muskox.federation.protocol import messages
from muskox.federation.transport.interface import Packet
from muskox.privacy.secure_aggregation.masker import Masker
from muskox.state import Tensors


def answer(masker: Masker, request: messages.Stage, *, abstains: bool) -> Packet:
    match request:
        case messages.Advertise():
            return Packet(
                masker.advertise(request.label, abstains=abstains).model_dump_json().encode()
            )
        case messages.Distribute():
            boxes = masker.distribute(request.label, request.adverts)
            return Packet(messages.SharesReply(by_peer=boxes).encode())
        case messages.Confirm():
            signature = masker.confirm(request.label, request.survivors)
            return Packet(messages.ConfirmReply(signature=signature).encode())
    shares, terms = masker.unmask(request.label, request.signatures)
    return Packet(messages.SharesReply(by_peer=shares, terms=terms).encode())


def add_up(masker: Masker, request: messages.AddUp, words: Tensors, scored: str = "") -> Packet:
    """`scored` is a hash of the model that was scored, and of the settings."""
    terms = digest([scored, request.model_dump(exclude={"cohort"})])
    masker.mask(request.label, request.cohort, terms, words)
    return Packet(messages.AddUpReply().encode(), messages.pack(words=words))

"""A site's replies at the stages of a masked sum."""

from contextlib import suppress

from muskox.documents import digest
from muskox.federation.protocol import messages
from muskox.federation.transport.interface import Packet
from muskox.privacy.secure_aggregation.masker import Masker
from muskox.privacy.secure_aggregation.memory import SignedError, StaleError
from muskox.privacy.secure_aggregation.rules import Label
from muskox.state import Tensors


def answer(masker: Masker, request: messages.Stage, *, abstains: bool) -> messages.Header:
    """Where it cannot take part in the next round, it still finishes this one."""
    label, is_training = request.label, request.label.step == "train"
    following = Label(step="train", round=label.round + 1)
    match request:
        case messages.Advertise():
            return masker.advertise(label, abstains=abstains)
        case messages.Distribute():
            return messages.DistributeReply(boxes=masker.distribute(label, request.adverts))
        case messages.Confirm():
            signature, advert = masker.confirm(label, request.survivors), None
            if request.goes_on and is_training:
                with suppress(SignedError):
                    advert = masker.advertise(following, abstains=abstains)
            return messages.ConfirmReply(signature=signature, advert=advert)
        case messages.Unmask():
            (shares, terms), boxes = masker.unmask(label, request.signatures), None
            if request.adverts and is_training:
                with suppress(StaleError):
                    boxes = masker.distribute(following, request.adverts)
            return messages.UnmaskReply(shares=shares, terms=terms, boxes=boxes)


def add_up(masker: Masker, request: messages.AddUp, words: Tensors, scored: str = "") -> Packet:
    """`scored` is a hash of the model that was scored, and of the settings."""
    terms = digest([scored, request.model_dump(exclude={"cohort"})])
    masker.mask(request.label, request.cohort, terms, words)
    return Packet(messages.AddUpReply().encode(), messages.pack(words=words))

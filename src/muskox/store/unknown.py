"""What `unknown.safetensors` says about the check for pictures of no known class."""

from pydantic import Field

from muskox.documents import Document, Record

_FOREIGN = {"clothes": "Foreign: Fashion-MNIST's clothes", "patterns": "Foreign: random blobs"}


class Refusals(Record):
    pictures: str  # "test", "validation", or a kind of foreign ones
    images: int
    refused: int
    attacked: int  # the first of them. The attacker wants the model's own refused, and no others
    refused_under_attack: int

    @property
    def label(self) -> str:
        return _FOREIGN.get(self.pictures, f"Its own {self.pictures} images")


class UnknownRecord(Document):
    rounds: int
    uses_adviser: bool  # its features, and not the model's own
    validated: int  # the images that set its threshold
    rates: list[Refusals] = Field(default=[])

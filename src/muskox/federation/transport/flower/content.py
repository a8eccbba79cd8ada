"""A packet, and a few fields about it, as the content of a Flower message."""

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from muskox.federation.transport.interface import PROTOCOL, Packet

NOTHING = Packet(b"")


def pack(packet: Packet, **fields: str) -> RecordDict:
    """Flower cuts an array into chunks, and holds equal ones once."""
    arrays = {
        name: Array(dtype="uint8", shape=(len(part),), stype="bytes", data=part)
        for name, part in vars(packet).items()
        if part
    }
    about = ConfigRecord({"protocol": str(PROTOCOL), **fields})
    return RecordDict({"about": about, "packet": ArrayRecord(arrays)})


def unpack(content: RecordDict) -> tuple[Packet, dict[str, str]]:
    arrays = content.array_records.get("packet", ArrayRecord())
    parts = (bytes(arrays[name].data) if name in arrays else b"" for name in ("header", "tensors"))
    about = content.config_records.get("about", ConfigRecord())
    return Packet(*parts), {name: str(value)[:300] for name, value in about.items()}

"""What a column gives, by its header; and which part a word names."""

import re
from collections.abc import Sequence

from muskox.config.values import AUTO
from muskox.data.images import Part
from muskox.data.request import Request
from muskox.errors import MuskoxError, suggestion

PARTS = {
    **dict.fromkeys(("train", "training"), Part.TRAIN),
    **dict.fromkeys(("val", "valid", "validation"), Part.VALIDATION),
    **dict.fromkeys(("test", "testing"), Part.TEST),
}
_FILLERS = "annotations data dicom files image images img imgs input jpg label labels list meta "
_FILLERS += "metadata part photos pictures png scans set split truth"
# For each role, from the surest header to the least sure.
_HEADERS = {
    "file": "file filename filepath path imagepath imagefile imagename image img imageid imgid "
    "imageindex picture photo pixelvalues idcode id name x",
    "label": "label labels finelabel class classname classlabel category diagnosis dx target "
    "finding findings findinglabels classid y",
    "site": "site siteid clinic hospital centre center institution client clientid",
    "part": "part split subset partition set usage",
    "group": " ".join(
        f"{who}{tag}"
        for who in ("patient", "subject", "participant", "person")
        for tag in ("", "id", "no", "nr", "num", "number", "code", "name")
    )
    + " mrn pid caseid lesionid groupid",
}


def normalise(header: str) -> str:
    return re.sub(r"[\W_]", "", header).casefold()


def is_known(header: str, request: Request) -> bool:
    named = [request.group, *(each.partition("=")[2] for each in request.columns)]
    return normalise(header) in {
        *" ".join(_HEADERS.values()).split(),
        *filter(None, map(normalise, named)),
    }


def candidates(role: str, headers: Sequence[str]) -> list[int]:
    plains = [normalise(header) for header in headers]
    return [plains.index(name) for name in _HEADERS[role].split() if name in plains]


def find_named(headers: Sequence[str], request: Request, where: object) -> dict[str, int]:
    """The columns that the user named."""
    plains, found = [normalise(header) for header in headers], {}
    for role, _, header in (each.partition("=") for each in request.columns):
        if normalise(header) not in plains:
            raise MuskoxError(
                f"data.columns: {where} has no column '{header}'. {suggestion(header, headers)}"
            )
        found[role] = plains.index(normalise(header))
    if request.group not in {AUTO, "none"} and normalise(request.group) in filter(None, plains):
        found["group"] = plains.index(normalise(request.group))
    return found


def assign_roles(headers: Sequence[str], request: Request, where: object) -> dict[str, int]:
    found = {role: each[0] for role in _HEADERS if (each := candidates(role, headers))}
    named = find_named(headers, request, where)
    if request.group != AUTO:
        found.pop("group", None)
    # A column of people can be the label, and is then no group.
    return {k: v for k, v in found.items() if v not in named.values() or k == "file"} | named


def parse_part(name: str) -> Part | None:
    """Of names such as train, Test_images and ISIC_2019_Training, but not Val de Grace."""
    words = re.findall(r"[^\W\d_]+", name.lower())
    found = {PARTS[word] for word in words if word in PARTS}
    is_plain = {*words} <= {*PARTS, *_FILLERS.split()} or any(map(str.isdecimal, name))
    return found.pop() if len(found) == 1 and is_plain else None
